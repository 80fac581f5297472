//! The faults that a scheduler raises for a kernel's thread.

use gin_device::abi::{FaultRecord, LaunchView};
use gin_device::{Fault, FaultKind};
use std::any::Any;
use std::cell::RefCell;
use std::panic;
use std::sync::Once;

thread_local! {
    /// Where this thread last panicked, which only a panic hook is told.
    static PLACE: RefCell<(String, u32)> = RefCell::default();
}

/// Puts a hook in front of the application's. If that later sets its own, places are unknown.
pub fn note_panic_places() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if let Some(place) = info.location() {
                let _ = PLACE.try_with(|noted| noted.replace((place.file().into(), place.line())));
            }
            previous(info);
        }));
    });
}

pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("")
}

/// For the thread whose position the scheduler gives.
///
/// # Safety
/// The view's launch has not ended.
pub unsafe fn raise_panic(view: &LaunchView, panic: &(dyn Any + Send)) {
    let (file, line) = PLACE.take();
    let fault = Fault::of_kernel(FaultKind::Panic);
    // SAFETY: the caller's contract.
    unsafe {
        FaultRecord::raise(view.record, view.state, fault, (&file, line), panic_message(panic))
    };
}
