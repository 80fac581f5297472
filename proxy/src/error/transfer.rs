//! The error of work that was not carried out.

use super::completion::CompletionError;
use crate::failure::Failure;

/// Why an operation was not carried out.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TransferError {
    /// One of its requests failed.
    #[error(transparent)]
    Completion(#[from] CompletionError),
    /// Its peer is known to have failed.
    #[error("{0}")]
    Peer(Failure),
    /// Its descriptor was invalid.
    #[error("the proxy refused an operation on context {context}: {reason}")]
    Rejected { context: usize, reason: String },
    #[error("internal error in the proxy: {0}")]
    Internal(String),
}

impl TransferError {
    /// The rank that can no longer be reached, if that is the cause.
    pub fn peer(&self) -> Option<usize> {
        match self {
            Self::Completion(error) => Some(error.peer),
            Self::Peer(failure) => Some(failure.rank),
            Self::Rejected { .. } | Self::Internal(_) => None,
        }
    }
}
