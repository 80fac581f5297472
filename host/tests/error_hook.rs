//! `Communicator::on_kernel_error`.

use gin_device::Signal;
use gin_host::{Config, Error, ErrorKind, run_local};
use std::sync::mpsc;
use std::time::{Duration, Instant};

#[test]
fn a_failed_kernel_ends_only_after_the_hook_has_its_error() {
    run_local(2, &Config::default(), |comm| {
        let (sender, errors) = mpsc::channel();
        comm.on_kernel_error(move |error| {
            std::thread::sleep(Duration::from_millis(100));
            sender.send(error).unwrap();
        })?;
        let second = comm.on_kernel_error(|_| {});
        assert_eq!(second.unwrap_err().kind(), ErrorKind::InvalidInput);
        comm.host_barrier()?;
        if comm.rank() == 1 {
            comm.monitor().abort();
            return Ok(());
        }

        comm.stream().wait_from(1, Signal::new(0), 1)?;
        let returned = comm.stream().synchronize().unwrap_err();
        let hooked = errors.try_recv().expect("the hook has run");
        assert_eq!((hooked.kind(), hooked.culprit()), (returned.kind(), Some(1)));
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn kernels_stop_waiting_for_a_hook_that_does_not_end() {
    run_local(1, &Config::default(), |comm| {
        let (_release, released) = mpsc::channel::<()>();
        comm.on_kernel_error(move |_| _ = released.recv())?;
        comm.set_kernel_timeout(Duration::from_millis(1))?;
        comm.stream().wait_from(0, Signal::new(0), 1)?;
        assert!(comm.stream().synchronize().is_err());

        // Another hook is accepted once the first holds no kernel back.
        let started = Instant::now();
        while comm.on_kernel_error(|_| {}).is_err() {
            assert!(started.elapsed() < Duration::from_secs(20), "later kernels still wait");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok::<_, Error>(())
    })
    .unwrap();
}
