//! Hosts and environments in which the bootstrap is difficult, or must fail.

use crate::hosts::{ADDRESSES, Host, assert_crossed_hosts, by_hand, start_four};
use crate::support::{BENCH, Finished, GIN, Running, command, finish_all, run};
use std::time::Duration;

/// Runs 24 ranks over tcp, which need thousands of descriptors, after `ulimit` with `flags`.
fn many_sockets(flags: &str, bench_flags: &str) -> Finished {
    let script = format!(
        "ulimit {flags}; exec \"$0\" bench barrier --ranks 24 --transport tcp --sizes 0 --iters 1 \
         --warmup 0 {bench_flags}"
    );
    // `timeout` ends a job that waits for its own deadline.
    let words = ["timeout", "-sKILL", "50", "sh", "-ec", &script, GIN];
    run(&mut command(&words, "GIN_TIMEOUT=1day GIN_PROXY_SPIN=0"))
}

#[test]
fn a_low_soft_limit_on_open_files_is_raised() {
    many_sockets("-Sn 1024", "").succeeded();
}

/// Each limit is reached at another step of the set-up.
#[test]
fn the_hard_limit_on_open_files_is_an_error_at_once_that_names_it() {
    for (limit, flags) in
        [(40, ""), (200, ""), (1024, ""), (20, "--processes"), (60, "--processes")]
    {
        let finished = many_sockets(&format!("-n {limit}"), flags);
        finished.assert_failed(1, &format!("at most {limit} open files"));
        assert!(!finished.stderr.contains("GIN_SOCKET_IFNAME"), "{finished:?}");
    }
}

#[test]
fn a_job_that_is_described_in_part_is_an_error_that_names_the_rest() {
    for (variables, missing) in
        [("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"), ("RANK=0 MASTER_ADDR=localhost", "WORLD_SIZE")]
    {
        let finished = run(&mut command(&[GIN, "bench", "put-latency", "--iters=1"], variables));
        finished.assert_failed(2, &format!("{missing} is not set"));
    }
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn ranks_wait_for_the_roots_name_to_resolve() {
    let hosts = Host::pair();
    let ranks = start_four(&hosts, &BENCH, |rank| by_hand(rank, "late.invalid:29400", "t"));
    std::thread::sleep(Duration::from_secs(2));
    for host in &hosts {
        host.add_name("late.invalid", ADDRESSES[0]);
    }
    assert_crossed_hosts(&finish_all(ranks));
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn rank_0_may_call_its_own_host_localhost() {
    let variables = |rank: usize| {
        let master = ["localhost", "node09"][rank / 2];
        format!("RANK={rank} WORLD_SIZE=4 MASTER_ADDR={master} MASTER_PORT=29500 GIN_TIMEOUT=20s")
    };
    assert_crossed_hosts(&finish_all(start_four(&Host::pair(), &BENCH, variables)));
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn hosts_whose_only_routable_address_is_on_loopback_connect() {
    let hosts = Host::pair();
    for (host, [own, other]) in hosts.iter().zip([ADDRESSES, [ADDRESSES[1], ADDRESSES[0]]]) {
        host.shell(&format!(
            "ip address flush dev eth0; ip address add {own}/32 dev lo
             echo 0 >/proc/sys/net/ipv4/conf/eth0/arp_ignore
             echo 0 >/proc/sys/net/ipv4/conf/eth0/rp_filter
             ip route add {other}/32 dev eth0 src {own}"
        ));
    }
    let ranks = start_four(&hosts, &BENCH, |rank| by_hand(rank, "node09:29400", "t"));
    assert_crossed_hosts(&finish_all(ranks));
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_host_with_both_protocols_connects_to_one_with_only_ipv6() {
    for only_ipv6 in [0, 1] {
        let hosts = Host::pair();
        hosts[only_ipv6].shell("ip -4 address flush dev eth0");
        for (host, address) in hosts.iter().zip(["fd00::1", "fd00::2"]) {
            host.shell(&format!("ip address add {address}/64 dev eth0 nodad"));
        }
        for setting in ["", "GIN_SOCKET_IFNAME=eth0"] {
            let variables = |rank| {
                format!("{} {setting} GIN_TIMEOUT=20s", by_hand(rank, "[fd00::1]:29400", "t"))
            };
            assert_crossed_hosts(&finish_all(start_four(&hosts, &BENCH, variables)));
        }
    }
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn a_loopback_interface_that_is_down_is_an_error_at_once() {
    let [host, _] = &Host::pair();
    host.shell("ip link set lo down");
    let bench = ["timeout", "-sKILL", "20", GIN, "bench", "put-latency"];
    let launched = ["timeout", "-sKILL", "20", GIN, "run", "-n2", "--", GIN, "bench", "barrier"];
    for words in [&bench[..], &launched] {
        let job = Running::start(&mut host.command(words, "GIN_TIMEOUT=1day"));
        job.finish().assert_failed(1, "ip link set lo up");
    }
}

#[test]
#[ignore = "needs root: tests/run netns"]
fn falling_back_to_tcp_between_real_hosts_gets_a_warning() {
    let variables = |rank| by_hand(rank, "node09:29400", "t") + " GIN_IB_DISABLE=1";
    let finished = finish_all(start_four(&Host::pair(), &BENCH, variables));
    assert!(finished.stderr.contains("falls back to tcp"), "{finished:?}");
}
