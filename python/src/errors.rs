//! gin-rt's errors as the exceptions of `gin_rt.errors`.

use gin_rt::device::FaultKind;
use gin_rt::{Error, ErrorKind};
use pyo3::prelude::*;

/// Returns an `InvalidInputError`, which is also a `ValueError`.
macro_rules! invalid {
    ($($message:tt)+) => {
        return Err($crate::errors::raise(gin_rt::Error::new(
            gin_rt::ErrorKind::InvalidInput,
            format_args!($($message)+),
        )))
    };
}
pub(crate) use invalid;

/// The exception for `error`, with its kind and culprit.
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        let make = || {
            let class = py.import("gin_rt.errors")?.getattr(class_name(&error))?;
            class.call1((error.to_string(), error.kind().name(), error.culprit()))
        };
        make().map_or_else(|failure| failure, PyErr::from_value)
    })
}

fn class_name(error: &Error) -> &'static str {
    let fault = error.kernel_fault().map(|kernel| kernel.fault.kind());
    match (error.kind(), fault) {
        (ErrorKind::InvalidInput, _) => "InvalidInputError",
        (ErrorKind::Mismatch, _) => "MismatchError",
        (ErrorKind::Timeout, _) | (_, Some(FaultKind::Timeout)) => "DeadlineError",
        (ErrorKind::Aborted, _) | (_, Some(FaultKind::Aborted)) => "AbortedError",
        (ErrorKind::PeerFailed, _) | (_, Some(FaultKind::PeerFailed)) => "PeerFailedError",
        (ErrorKind::Transfer, _) if error.culprit().is_some() => "PeerFailedError",
        _ => "Error",
    }
}
