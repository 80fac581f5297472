//! What streams and graphs may keep after the application has let go of it.

use gin_device::Signal;
use gin_host::{Communicator, Config, Error, Job, Memory, Transport, run_local};
use std::process::Command;
use std::sync::Arc;

#[test]
fn deregistering_drops_the_owner_although_no_stream_was_synchronised() {
    for transport in [Transport::Direct, Transport::Tcp] {
        run_local(2, &Config::default().transport(transport), |comm| {
            let mut memory = vec![comm.rank() as u128; 2];
            let owner = Arc::new(());
            // SAFETY: `memory` outlives the registration, and is not used meanwhile.
            let mut window =
                unsafe { comm.register(Memory::Device, memory.as_mut_ptr(), 2, owner.clone()) }?;
            let peer = 1 - comm.rank();
            let other_stream = comm.new_stream()?;
            comm.stream().put(peer, &window, 1, &window, ..1)?;
            other_stream.put(peer, &window, 1, &window, ..0)?;
            comm.deregister(&mut window)?;
            assert_eq!(Arc::strong_count(&owner), 1);
            assert_eq!(memory[1], peer as u128);
            other_stream.synchronize()?;
            comm.stream().synchronize()?;
            comm.host_barrier()?;
            Ok::<_, Error>(())
        })
        .unwrap();
    }
}

/// Rank 1 is a copy of this program, in which the same test runs.
#[test]
fn an_exit_with_a_graph_that_was_never_destroyed_is_no_death() {
    const NAME: &str = "an_exit_with_a_graph_that_was_never_destroyed_is_no_death";
    let signal = Signal::new(0);
    if Job::is_in_env() {
        let job = Job::from_env().unwrap();
        let comm = Communicator::connect(&job, &Config::from_env().unwrap()).unwrap();
        let stream = comm.stream();
        let graph = stream.capture(|| stream.wait_more_from(0, signal, 1)).unwrap();
        stream.replay(&graph).unwrap();
        stream.synchronize().unwrap();
        return std::mem::forget(graph);
    }
    for (transport, name) in [(Transport::Direct, "direct"), (Transport::Tcp, "tcp")] {
        let jobs = Job::local_processes(2).unwrap();
        let mut program = Command::new(std::env::current_exe().unwrap());
        program.args(["--exact", NAME]).envs(jobs[1].env()).env("GIN_TRANSPORT", name);
        let mut peer = program.spawn().unwrap();
        let comm = Communicator::connect(&jobs[0], &Config::default().transport(transport));
        let comm = comm.unwrap();
        // The peer's acknowledgement of this must come before its goodbye.
        comm.stream().signal(1, signal, 1).unwrap();
        comm.stream().synchronize().unwrap();
        assert!(peer.wait().unwrap().success());

        comm.stream().wait_from(1, signal, 1).unwrap();
        let error = comm.stream().synchronize().unwrap_err();
        assert_eq!(error.culprit(), Some(1));
        assert_eq!(comm.failed_ranks(), [0; 0], "{error}");
    }
}
