//! What can go wrong in the proxy.

use crate::os::open_files::remedy_for;
use std::fmt::Display;

/// A device, connection or registration could not be set up.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(pub String);

impl SetupError {
    /// For `map_err`: puts what was being done before the cause.
    pub fn during<E: Display>(what: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| {
            let message = format!("{what}: {cause}");
            let remedy = remedy_for(&message).unwrap_or_default();
            Self(message + &remedy)
        }
    }
}
