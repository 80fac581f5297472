//! Ownership of verbs objects, and the errors of verbs calls.

use crate::error::SetupError;
use std::ffi::c_int;
use std::fmt::Display;
use std::io;
use std::ptr::NonNull;

/// Owns a verbs object, and destroys it when dropped. Whoever holds one must keep the object's
/// parents alive, in fields that are dropped after it.
pub struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes ownership of `object`, or returns `errno` if it is null.
    ///
    /// # Safety
    /// A verb has just returned `object`, and `destroy` is the verb that undoes that one.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        NonNull::new(object)
            .map(|object| Self { object, destroy })
            .ok_or_else(io::Error::last_os_error)
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `new` was given the right verb, and the object's children have been destroyed.
        let code = unsafe { (self.destroy)(self.get()) };
        if code != 0 {
            tracing::warn!("destroying an {} returned {code}", std::any::type_name::<T>());
        }
    }
}

/// Converts the result of a verb that either returns an errno, or returns -1 and sets it.
pub fn check(code: c_int, what: impl Display) -> Result<(), SetupError> {
    match code {
        0 => Ok(()),
        -1 => Err(SetupError::during(what)(io::Error::last_os_error())),
        _ => Err(SetupError::during(what)(io::Error::from_raw_os_error(code.abs()))),
    }
}
