//! Real verbs, on the Soft-RoCE devices `rxe0` and `rxe1`. `tests/run verbs` runs these in a guest.

#[path = "../../../../proxy/tests/paths/batch_model.rs"]
mod batch_model;
mod cable;
mod failover;
#[path = "../../../../proxy/tests/paths/fake_gpu.rs"]
mod fake_gpu;
mod header;
mod mixed;
#[path = "../../../../proxy/tests/paths/model.rs"]
mod model;
#[path = "../../../../proxy/tests/paths/rig.rs"]
#[expect(dead_code, reason = "the proxy's own tests use the rest")]
mod rig;
mod spy;

use gin_conformance::stand_in::{StandIn, behind};
use gin_proxy::verbs::sys;
use gin_proxy::verbs::sys::{
    IBV_WR_ATOMIC_FETCH_AND_ADD as ADD, IBV_WR_RDMA_READ as READ, IBV_WR_RDMA_WRITE as WRITE,
};
use gin_rt::device::FaultKind;
use gin_rt::{
    Communicator, Config, Grid, Job, LinkLayer, Memory, RequestKind, Result, Status, Transport,
    Window,
};
use gin_test_kernels::script::{Step, action::*, by, script};
use spy::{Log, Method, Posted, log};
use std::process::Command;
use std::time::{Duration, Instant};

const ORDERED: StandIn = StandIn { orders_rdma_writes: true };
const UNORDERED: StandIn = StandIn { orders_rdma_writes: false };

/// Returns the settings for a test over verbs, and resets the spy's log. The `broken` methods of
/// registration will fail.
fn verbs(broken: &[Method]) -> Config {
    *log() = Log { broken: broken.to_vec(), ..Log::default() };
    Config::default().transport(Transport::Verbs)
}

/// Only a test that has failed waits to the end.
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let end = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < end, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn moves_data(case: &str) -> bool {
    let words = [
        "put",
        "get",
        "signal",
        "flush",
        "quiet",
        "packet",
        "window",
        "all_to_all",
        "model",
        "random",
    ];
    words.iter().any(|word| case.contains(word))
}

/// One case for each kind of request and of promise, since each connection is slow in the guest.
fn is_a_sample(case: &str) -> bool {
    let words = [
        "any_length_and",
        "gets_are_visible",
        "both_memories",
        "weak_signal",
        "window_address",
        "after_a_quiet_any",
        "their_own_flags",
        "random_programs",
    ];
    words.iter().any(|word| case.contains(word))
}

fn run_script(comm: &Communicator, steps: &[Step], window: &Window<u8>) -> Result<()> {
    comm.run::<script>(
        Grid::new(1, 1),
        (by::THREAD, &comm.buffer_from(steps)?, window, window, &comm.buffer(0)?),
    )
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn two_processes_conform_from_rxe0_to_rxe1() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let ranks = [0, 1].map(|rank| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gin-conformance"));
        // In the guest, these three take longer than all the others together.
        command.arg("--skip=a_hundred,more_work_than");
        command.arg("--transport=verbs").env("GIN_IB_HCA", format!("=rxe{rank}"));
        command
            .envs(Job::new(rank, 2, &port.to_string(), "conformance").unwrap().env())
            .spawn()
            .unwrap()
    });
    assert_eq!(ranks.map(|mut rank| rank.wait().unwrap().success()), [true; 2]);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn gpu_windows_conform_by_dmabuf_with_signals_on_the_gpu() {
    ORDERED.conform(&verbs(&[]), moves_data);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn gpu_windows_conform_by_peermem_with_signals_on_the_host() {
    UNORDERED.conform(&verbs(&[Method::DmaBuf]), is_a_sample);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn gpu_memory_is_registered_by_dmabuf_and_else_by_peermem() {
    for (broken, tried, route) in [
        // The way that works is taken twice: strictly ordered for atomics, and relaxed for data.
        (&[][..], &[Method::DmaBuf, Method::DmaBuf][..], "DMA-BUF"),
        (&[Method::DmaBuf], &[Method::DmaBuf, Method::Peermem, Method::Peermem], "peermem"),
    ] {
        gin_host::run_setups(
            ORDERED.pair(&verbs(broken).contexts(1).ib_failover(false)),
            |_, setup| {
                let comm = setup.connect()?;
                let window = comm.window::<u8>(100)?;
                let ways: Vec<_> = log()
                    .registrations
                    .iter()
                    .filter(|attempt| attempt.address == window.as_ptr() as u64)
                    .map(|attempt| attempt.method)
                    .collect();
                assert_eq!(
                    (&ways[..], window.registration(), comm.placement().signal_memory),
                    (tried, route, Memory::Device)
                );
                comm.host_barrier()
            },
        )
        .unwrap();
        let has = |access: u32, flag: u32| access & flag != 0;
        let signals: Vec<_> = log()
            .registrations
            .iter()
            .copied()
            .filter(|attempt| has(attempt.access, sys::IBV_ACCESS_REMOTE_ATOMIC))
            .collect();
        assert!(signals.iter().any(|attempt| attempt.method == Method::DmaBuf));
        assert!(
            signals.iter().all(|attempt| !has(attempt.access, sys::IBV_ACCESS_RELAXED_ORDERING))
        );
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn gpu_windows_conform_by_staging_without_gpudirect() {
    ORDERED.conform(&verbs(&[Method::DmaBuf, Method::Peermem]), is_a_sample);
}

fn assert_gives_both_reasons(message: &str) {
    let reasons = ["ibv_reg_dmabuf_mr: Operation not supported", "peermem: Bad address"];
    assert!(reasons.iter().all(|reason| message.contains(reason)), "{message}");
}

/// Each rank puts 9 into the other's window with a signal, and waits for the other's.
fn exchange_a_value(comm: &Communicator, window: &Window<u8>) -> Result<()> {
    let peer = 1 - comm.rank() as u64;
    run_script(
        comm,
        &[[PUT_VALUE_SIGNAL, peer, 0, 9, 8, 0, 1], [WAIT_NEXT, peer, 0, 0, 0, 0, 0]],
        window,
    )?;
    assert_eq!(window.to_vec()?[0], 9);
    comm.host_barrier()
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn without_gpudirect_both_reasons_are_given_and_only_gpu_windows_are_staged() {
    gin_host::run_setups(ORDERED.pair(&verbs(&[Method::DmaBuf, Method::Peermem])), |_, setup| {
        let comm = setup.connect()?;
        let on_gpu = comm.window::<u8>(100)?;
        let on_host = comm.window_in(Memory::Host, 8)?;
        assert_gives_both_reasons(on_gpu.registration());
        assert_eq!(
            (on_host.registration(), comm.placement().signal_memory),
            ("pinned host memory", Memory::Host)
        );
        exchange_a_value(&comm, &on_gpu)?;
        exchange_a_value(&comm, &on_host)
    })
    .unwrap();
}

/// Under adaptive routing, a write may land before an earlier one.
#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn staged_bytes_are_announced_by_an_atomic() {
    let put = [[PUT, 1, 0, 0, 777, 0, 0], [QUIET, 0, 0, 0, 0, 0, 0]];
    let posts =
        posts_with(&verbs(&[Method::DmaBuf, Method::Peermem]), UNORDERED, Memory::Device, &put);
    let opcodes = Vec::from_iter(posts.iter().map(|(post, _)| post.opcode));
    assert!(!posts.is_empty() && opcodes.chunks(2).all(|it| it == [WRITE, ADD]), "{posts:?}");
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn staging_is_an_error_with_both_reasons_where_falling_back_is_forbidden() {
    let config = verbs(&[Method::DmaBuf, Method::Peermem]).allow_fallback(false);
    gin_host::run_setups(UNORDERED.pair(&config), |_, setup| {
        let comm = setup.connect()?;
        assert_gives_both_reasons(&comm.window::<u8>(100).unwrap_err().to_string());
        exchange_a_value(&comm, &comm.window_in(Memory::Host, 8)?)
    })
    .unwrap();
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_signal_on_the_gpu_counts_both_the_nics_additions_and_the_agents() {
    gin_host::run_setups(ORDERED.pair(&verbs(&[])), |_, setup| {
        let comm = setup.connect()?;
        let registered = comm.window::<u8>(8)?;
        log().broken = vec![Method::DmaBuf, Method::Peermem];
        let staged = comm.window::<u8>(8)?;
        assert_gives_both_reasons(staged.registration());
        assert_eq!(comm.placement().signal_memory, Memory::Device);
        for window in [&registered, &staged, &registered, &staged] {
            exchange_a_value(&comm, window)?;
        }
        Ok::<_, gin_rt::Error>(())
    })
    .unwrap();
}

/// Sets the soft limit on locked memory, and returns the old one.
fn limit_locked_memory(bytes: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: room for the limit, which is then valid.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit), 0);
        let old = std::mem::replace(&mut limit.rlim_cur, bytes);
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        old
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn memory_over_the_locked_limit_is_an_error_with_the_size_the_limit_and_the_remedy() {
    let without_capabilities = || {
        // CAP_IPC_LOCK exempts root. Capabilities belong to a thread, so this one gives up its own.
        let version_3 = [0x2008_0522_u32, 0];
        let none = [0_u32; 6];
        // SAFETY: the header and the two sets that this version takes.
        assert_eq!(unsafe { libc::syscall(libc::SYS_capset, &version_3, &none) }, 0);
        let comm = Communicator::connect(&Job::local(1).unwrap()[0], &verbs(&[])).unwrap();
        let old = limit_locked_memory(64 << 10);
        let outcome = comm.window_in::<u8>(Memory::Host, 1 << 20).map(drop);
        limit_locked_memory(old);
        outcome
    };
    let message = std::thread::spawn(without_capabilities).join().unwrap().unwrap_err().to_string();
    let parts = ["1048576 bytes", "limited to 65536 bytes", "ulimit -l"];
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

/// The chains that rank 0 posts for `steps`, on a window in `memory`, and whether each request's
/// local and remote addresses are on a GPU.
fn posts_of(gpu: StandIn, memory: Memory, steps: &[Step]) -> Vec<(Posted, [bool; 2])> {
    posts_with(&verbs(&[]), gpu, memory, steps)
}

fn posts_with(
    config: &Config,
    gpu: StandIn,
    memory: Memory,
    steps: &[Step],
) -> Vec<(Posted, [bool; 2])> {
    let both_idle = std::sync::Barrier::new(2);
    let mut posts = gin_host::run_setups(gpu.pair(config), |rank, setup| {
        let comm = setup.connect()?;
        let window = comm.window_in(memory, 4096)?;
        let mut posts = Vec::new();
        both_idle.wait();
        if rank == 0 {
            log().chains.clear();
            let outcome = run_script(&comm, steps, &window);
            posts = log()
                .chains
                .concat()
                .into_iter()
                .map(|post| (post, [post.local, post.remote].map(|at| behind(at).is_some())))
                .collect();
            both_idle.wait();
            outcome?;
        } else {
            both_idle.wait();
        }
        Ok::<_, gin_rt::Error>(posts)
    });
    posts.as_mut().unwrap().swap_remove(0)
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_flush_read_comes_before_a_signal_in_other_memory_than_its_data() {
    for (gpu, memory) in [
        (ORDERED, Memory::Device),
        (ORDERED, Memory::Host),
        (UNORDERED, Memory::Device),
        (UNORDERED, Memory::Host),
    ] {
        let posts = posts_of(gpu, memory, &[[PUT_SIGNAL, 1, 0, 0, 100, 0, 1]]);
        let data = memory == Memory::Device;
        let signal = gpu.orders_rdma_writes;
        let got: Vec<_> =
            posts.iter().map(|(post, on_gpu)| (post.opcode, on_gpu[1], post.flags)).collect();
        let signalled = sys::IBV_SEND_SIGNALED;
        let fence = sys::IBV_SEND_FENCE;
        match data == signal {
            true => assert_eq!(got, [(WRITE, data, 0), (ADD, signal, signalled)]),
            false => assert_eq!(
                got,
                [(WRITE, data, 0), (READ, data, fence), (ADD, signal, signalled | fence)]
            ),
        }
        assert!(posts.iter().all(|(post, _)| post.pair == posts[0].0.pair));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_nic_never_adds_to_a_window_which_other_senders_may_share() {
    let posts = posts_of(ORDERED, Memory::Device, &[[SIGNAL_WORD, 1, 0, 0, 0, 3, 1]]);
    // The frame and its count go to the staging rings, which are in host memory.
    assert!(!posts.is_empty() && posts.iter().all(|(_, [_, remote_on_gpu])| !remote_on_gpu));
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_get_into_gpu_memory_is_followed_by_a_loopback_read_of_it() {
    let get = [[GET, 1, 0, 64, 100, 0, 0], [FLUSH, 0, 0, 0, 0, 0, 0]];
    let [(read, [true, true]), (flush, [false, true])] =
        posts_of(ORDERED, Memory::Device, &get)[..]
    else {
        panic!("{:?}", log().chains)
    };
    assert_eq!((read.opcode, flush.opcode, flush.remote), (READ, READ, read.local));
    assert_ne!(read.pair, flush.pair);
    assert_eq!(posts_of(ORDERED, Memory::Host, &get).len(), 1);
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn values_go_inline_and_only_a_chains_last_request_completes() {
    let steps: Vec<_> = (0..200).map(|at| [PUT_VALUE, 1, 8 * at, at, 8, 0, 0]).collect();
    let posts = posts_of(UNORDERED, Memory::Host, &steps);
    assert!(
        posts.len() == 200
            && posts
                .iter()
                .all(|(post, _)| post.opcode == WRITE && post.flags & sys::IBV_SEND_INLINE != 0)
    );
    for chain in &log().chains {
        assert_eq!(
            chain.iter().position(|post| post.flags & sys::IBV_SEND_SIGNALED != 0),
            Some(chain.len() - 1)
        );
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/run verbs"]
fn a_real_error_completion_names_its_own_device() {
    let connected =
        gin_host::run_setups(UNORDERED.pair(&verbs(&[]).contexts(2).ib_timeout(14)), |_, setup| {
            let comm = setup.connect()?;
            Ok::<_, gin_rt::Error>((comm.window_in(Memory::Host, 4096)?, comm))
        });
    let (window, comm) = connected.unwrap().swap_remove(0); // Rank 1 is gone.
    assert_eq!(comm.placement().nics, ["rxe0:1", "rxe1:1"]);

    // Context 0 and rxe0 succeed first. Context 1 leaves by rxe1, for rank 1's rxe0.
    let flush = [FLUSH, 0, 0, 0, 0, 0, 0];
    let steps = [
        [PUT, 0, 0, 8, 8, 0, 0],
        flush,
        [CONTEXT, 0, 1, 0, 0, 0, 0],
        [GET, 1, 0, 0, 777, 0, 0],
        flush,
    ];
    let mut reader = gin_rt::ErrorReader::new();
    let mut record = None;
    let error = run_script(&comm, &steps, &window).unwrap_err();
    assert_eq!(error.kernel_fault().unwrap().fault.kind(), FaultKind::PeerFailed, "{error}");
    // The kernel hears that rank 1 has left before the NIC gives up.
    wait_until("the get has failed", || {
        record = reader.read().into_iter().find(|record| record.communicator == comm.id());
        record.is_some()
    });
    let failed = record.unwrap().error;
    assert_eq!(
        (failed.peer, failed.kind, failed.bytes, &failed.status),
        (1, RequestKind::Get, 777, &Status::Verbs(12)),
        "{error}"
    );
    let gids = ["::ffff:192.0.2.2", "::ffff:192.0.2.1"].map(|gid| gid.parse().ok());
    assert_eq!(
        (
            &*failed.route.device,
            failed.route.link_layer,
            [failed.route.local_gid, failed.route.remote_gid]
        ),
        ("rxe1", Some(LinkLayer::Roce), gids)
    );
    println!("{error}");
}
