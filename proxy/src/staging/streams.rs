//! What the staging agent needs of a network.

use crate::error::Status;
use std::io::{IoSlice, IoSliceMut};

/// Why a stream has ended.
#[derive(Clone, Debug)]
pub struct StreamError {
    pub status: Status,
    pub vendor_error: u32,
}

impl StreamError {
    #[cold]
    pub fn local(why: impl Into<String>) -> Self {
        Self { status: Status::Local(why.into()), vendor_error: 0 }
    }
}

/// A reliable byte stream to and from each of some peers. No call blocks.
pub trait Streams {
    fn reaches(&self, peer: usize) -> bool;
    /// Appends the peers for which `read` may have bytes or an error.
    fn readable(&mut self, peers: &mut Vec<usize>);
    /// Returns zero if nothing has arrived. An error comes after all that did.
    fn read(&mut self, peer: usize, to: &mut [IoSliceMut]) -> Result<usize, StreamError>;
    /// Returns zero if there is no room. An error is left for `read` to report, since the peer's last
    /// acknowledgements may still be unread.
    fn write(&mut self, peer: usize, from: &[IoSlice]) -> usize;
    /// The stream is not used again.
    fn close(&mut self, peer: usize);
    /// Whether what was written will arrive even if this is dropped now.
    fn is_flushed(&self) -> bool;
}
