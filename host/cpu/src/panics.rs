//! The place and the message of a kernel thread's panic, which go into the launch's fault.

use std::any::Any;
use std::cell::RefCell;
use std::panic;
use std::sync::Once;

thread_local! {
    /// The file and line of this OS thread's last panic, which only a panic hook is told.
    static LOCATION: RefCell<(String, u32)> = RefCell::default();
}

/// Puts a panic hook in front of the application's, once. If the application sets another hook later,
/// faults no longer say where a panic was.
pub fn record_panic_locations() {
    static HOOKED: Once = Once::new();
    if std::thread::panicking() {
        return; // To set a hook now, as when a destructor launches a kernel, would abort the program.
    }
    HOOKED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if let Some(place) = info.location() {
                let _ = LOCATION.try_with(|last| last.replace((place.file().into(), place.line())));
            }
            previous(info);
        }));
    });
}

/// The file and line of this OS thread's last panic. The line is 0 if it is not known.
pub fn take_panic_location() -> (String, u32) {
    // A thread may run a kernel while its own thread-local values are being dropped.
    LOCATION.try_with(RefCell::take).unwrap_or_default()
}

/// The text of a caught panic. It is empty if the panic's payload is not a string.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    match panic.downcast_ref::<String>() {
        Some(text) => text,
        None => panic.downcast_ref::<&str>().copied().unwrap_or(""),
    }
}
