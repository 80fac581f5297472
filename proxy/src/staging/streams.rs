//! The trait that a network implements in order to carry staged transfers.

use crate::error::ErrorStatus;

use std::io::{IoSlice, IoSliceMut};

/// A reliable byte stream to and from each of some peers. No call blocks.
pub trait Streams {
    /// Whether there is a stream with `peer`.
    fn reaches(&self, peer: usize) -> bool;
    /// Appends the peers for which `read` may have bytes or an error.
    fn readable(&mut self, peers: &mut Vec<usize>);
    /// Returns the number of bytes read, which is zero if nothing has arrived. An error comes only
    /// after all bytes that did arrive.
    fn read(&mut self, peer: usize, to: &mut [IoSliceMut]) -> Result<usize, ErrorStatus>;
    /// Returns the number of bytes written, which is zero if there is no room. An error is left for
    /// `read` to report, since the peer's last acknowledgements may still be unread.
    fn write(&mut self, peer: usize, from: &[IoSlice]) -> usize;
    /// Like `write`, but the stream may keep references to the bytes in place of a copy. The caller leaves
    /// them unchanged until the peer has read them. If only some are written, its next call for this peer
    /// is a `splice` of the rest.
    fn splice(&mut self, peer: usize, from: &[u8]) -> usize {
        self.write(peer, &[IoSlice::new(from)])
    }
    /// Closes the stream with `peer`, which is not used again.
    fn close(&mut self, peer: usize);
    /// Whether all that was written will arrive, even if the streams are dropped now.
    fn is_flushed(&self) -> bool;
}
