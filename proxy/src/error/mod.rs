//! The proxy's errors: of set-up, of transfers, and the process's log of failed requests.

mod completion;
mod route;
mod setup;
mod status;
mod store;
mod transfer;

pub use completion::{CompletionError, RequestKind};
pub use route::{LinkLayer, Route};
pub use setup::SetupError;
pub(crate) use status::{DEVICE_FAILED, FLUSHED, RESPONSE_TIMED_OUT};
pub use status::{ErrorStatus, RETRIES_EXCEEDED, Status};
pub use store::{CommunicatorId, ErrorReader, ErrorRecord, Outcome, store_error};
pub use transfer::TransferError;
