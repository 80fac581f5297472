//! The error of connecting ranks and registering memory.

use crate::os::open_files::remedy_for;
use std::fmt::Display;

/// A device, connection or registration could not be set up.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub String);

impl SetupError {
    /// Returns a function for `map_err`, which puts what was being done in front of the cause.
    pub fn during<E: Display>(what: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| {
            let message = format!("{what}: {cause}");
            let remedy = remedy_for(&message).unwrap_or_default();
            Self(message + &remedy)
        }
    }
}
