//! `Communicator::on_kernel_error`.

use gin_device::Signal;
use gin_host::{Config, Error, ErrorKind, run_local};
use std::sync::mpsc;
use std::time::Duration;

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
