//! The error of work that was not carried out.

use super::completion::CompletionError;
use crate::failure::Failure;

/// Work was not carried out.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Completion(#[from] CompletionError),
    #[error("{0}")]
    Peer(Failure),
    #[error("the proxy refused an operation on context {context}: {reason}")]
    Rejected { context: usize, reason: String },
    #[error("internal error in the proxy: {0}")]
    Internal(String),
}

impl TransferError {
    /// The rank that can no longer be reached.
    pub fn peer(&self) -> Option<usize> {
        match self {
            Self::Completion(error) => Some(error.peer),
            Self::Peer(failure) => Some(failure.rank),
            Self::Rejected { .. } | Self::Internal(_) => None,
        }
    }
}
