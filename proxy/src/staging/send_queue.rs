//! The frames that wait to go into one stream. Many of them leave in one vectored write.
//!
//! A long payload of GPU data is *spliced* instead: the socket refers to its block of the send pool, which
//! saves the sender's only copy on the CPU. TCP's own acknowledgement does not free the block, since a
//! receiver on the same host reads those very pages later. So the peer's agent says when it has read them.

use super::buffers::{PoolShare, SendPool};
use super::frame::{HEADER, Header, REPORT_CONSUMED, kind};
use super::streams::Streams;
use super::window::Span;
use crate::inbox::CopyQueue;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem::offset_of;

/// Host payloads up to this size are cheaper to copy than to name in a vectored write.
const INLINE_PAYLOAD: u32 = 1024;
/// A send queue is full at any of these three limits. They bound how long one lane's frame waits
/// behind another's.
const MAX_BYTES: usize = 1 << 20;
const MAX_INLINE: usize = 64 << 10;
const MAX_PIECES: usize = 64;
/// The shortest GPU payloads that are spliced. One that is alone in the queue must also make up for the
/// system calls of its signal and its report.
const SPLICED_IN_BULK: u32 = 32 << 10;
const SPLICED_ALONE: u32 = 128 << 10;
/// In a run of spliced frames, one in this many asks for a `CONSUMED`.
const FRAMES_PER_REPORT: usize = 4;

/// What all of an agent's links share in order to stage GPU data.
pub struct GpuStaging {
    /// Dropping it waits for its copies, so it comes first.
    pub copies: CopyQueue,
    pub pool: SendPool,
    /// Whether the pool has blocks, and the agent's receive buffer is pinned.
    pub has_buffers: bool,
    /// The memory that copies are using, each with the mark at which that ends.
    pub in_use: VecDeque<(u64, Span)>,
}

/// Where the bytes of a piece are.
enum Source {
    /// The next bytes of `SendQueue::inline`.
    Inline,
    /// In a host window. The channel is that of the request, and a reply has none.
    Window(Span, Option<u16>),
    /// In a block of the send pool.
    Block { index: usize, address: u64 },
    /// A whole frame in a block, which is sent by itself. Just before that, it is decided whether it
    /// `is_spliced`.
    Frame { index: usize, address: u64, is_spliced: Option<bool> },
    /// In a copy of what an abandoned lane had yet to send.
    Saved(Vec<u8>),
}

/// A contiguous run of bytes to send.
struct Piece {
    source: Source,
    len: usize,
    /// The mark of the GPU copy that must be done before this is sent.
    mark: u64,
}

/// The bytes that one link has yet to write to its stream.
#[derive(Default)]
pub struct SendQueue {
    pieces: VecDeque<Piece>,
    /// Headers and small payloads.
    inline: Vec<u8>,
    /// How much of the first piece has been sent, unless it is inline.
    sent: usize,
    bytes: usize,
    share: PoolShare,
    /// The block of each spliced frame that the peer may not have read, and the number of the report that
    /// will say that it has.
    spliced: VecDeque<(usize, u64)>,
    /// How many frames have asked for a report, and how many have been spliced since the last of those.
    reports_asked: u64,
    unreported: usize,
}

impl SendQueue {
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.bytes < MAX_BYTES && self.inline.len() < MAX_INLINE && self.pieces.len() < MAX_PIECES
    }

    /// Acknowledgements may join a full queue, but only up to a limit.
    pub fn has_room_for_answers(&self) -> bool {
        self.inline.len() < 2 * MAX_INLINE
    }

    /// Queues a frame that has no payload.
    pub fn put(&mut self, header: &Header) {
        self.put_inline(bytemuck::bytes_of(header), 0);
    }

    /// Queues a frame with a payload. Returns false, having done nothing, if GPU data finds no
    /// buffer.
    pub fn put_with(&mut self, header: &Header, payload: Span, gpu: &mut GpuStaging) -> bool {
        let len = payload.len();
        if payload.on_gpu() {
            let is_in_bulk = self.bytes >= SPLICED_IN_BULK as usize;
            let wants_splice = len >= if is_in_bulk { SPLICED_IN_BULK } else { SPLICED_ALONE };
            let Some(room) = gpu.pool.take(&mut self.share, &payload, wants_splice) else {
                return false;
            };
            // SAFETY: the pool outlives the queue, and `in_use` keeps the source.
            let mark = unsafe {
                gpu.copies.copy(room.kernel_address, payload.kernel_address(), len.into())
            };
            gpu.in_use.push_back((mark, payload));
            if room.can_splice {
                let address = room.address - HEADER as u64;
                // SAFETY: the slot has room for a header there, which no copy writes.
                unsafe { (address as *mut Header).write_unaligned(*header) };
                let source = Source::Frame { index: room.block, address, is_spliced: None };
                self.put_piece(source, HEADER + len as usize, mark);
                return true;
            }
            // The header waits too, or it would cost a write of its own.
            self.put_inline(bytemuck::bytes_of(header), mark);
            let source = Source::Block { index: room.block, address: room.address };
            self.put_piece(source, len as usize, mark);
        } else if len <= INLINE_PAYLOAD {
            self.put(header);
            // SAFETY: the span is live host memory.
            self.put_inline(unsafe { bytes_at(payload.address(), len as usize) }, 0);
        } else {
            self.put(header);
            let channel = (header.kind != kind::DATA).then_some(header.channel);
            self.put_piece(Source::Window(payload, channel), len as usize, 0);
        }
        true
    }

    fn put_inline(&mut self, bytes: &[u8], mark: u64) {
        self.inline.extend_from_slice(bytes);
        match self.pieces.back_mut() {
            Some(Piece { source: Source::Inline, len, .. }) if mark == 0 => {
                *len += bytes.len();
                self.bytes += bytes.len();
            }
            _ => self.put_piece(Source::Inline, bytes.len(), mark),
        }
    }

    fn put_piece(&mut self, source: Source, len: usize, mark: u64) {
        self.bytes += len;
        self.pieces.push_back(Piece { source, len, mark });
    }

    /// Makes one write of all that is ready. Returns whether the stream took any.
    pub fn send(&mut self, streams: &mut impl Streams, peer: usize, gpu: &mut GpuStaging) -> bool {
        let reached = gpu.copies.reached();
        let ready = |piece: &&Piece| piece.mark <= reached;
        if self.pieces.front().filter(ready).is_none() {
            return false;
        } else if let Some(written) = self.send_frame(streams, peer, &mut gpu.pool) {
            self.consume(written, &mut gpu.pool);
            return written > 0;
        }
        let mut slices = [IoSlice::new(&[]); MAX_PIECES];
        let mut inline = &self.inline[..];
        let mut sent = self.sent;
        let mut count = 0;
        for (slice, piece) in slices.iter_mut().zip(self.pieces.iter().take_while(ready)) {
            let bytes = match &piece.source {
                Source::Inline => inline.split_off(..piece.len).unwrap_or_default(),
                // SAFETY: the span is live host memory.
                Source::Window(span, _) => unsafe { bytes_at(span.address(), piece.len) },
                // SAFETY: this piece's part of a block, whose copy is done.
                Source::Block { address, .. } => unsafe { bytes_at(*address, piece.len) },
                Source::Saved(bytes) => bytes,
                Source::Frame { .. } => break,
            };
            *slice = IoSlice::new(&bytes[std::mem::take(&mut sent)..]);
            count += 1;
        }
        let written = streams.write(peer, &slices[..count]);
        self.consume(written, &mut gpu.pool);
        written > 0
    }

    /// If the first piece, which is ready, is a `Source::Frame`, writes it and returns the bytes written.
    fn send_frame(
        &mut self,
        streams: &mut impl Streams,
        peer: usize,
        pool: &mut SendPool,
    ) -> Option<usize> {
        let is_frame = |piece: &Piece| matches!(piece.source, Source::Frame { .. });
        let is_followed = self.pieces.get(1).is_some_and(is_frame);
        let piece = self.pieces.front_mut()?;
        let Source::Frame { index, address, ref mut is_spliced } = piece.source else {
            return None;
        };
        let is_spliced = *is_spliced.get_or_insert_with(|| {
            let is_spliced = pool.start_splice(index);
            if is_spliced {
                self.spliced.push_back((index, self.reports_asked + 1));
                self.unreported += 1;
            }
            if self.unreported > 0
                && (!is_followed || !is_spliced || self.unreported >= FRAMES_PER_REPORT)
            {
                self.unreported = 0;
                self.reports_asked += 1;
                // SAFETY: a byte of the frame's header, none of which has been sent.
                unsafe { *(address as *mut u8).add(offset_of!(Header, reason)) |= REPORT_CONSUMED };
            }
            is_spliced
        });
        // SAFETY: this piece's part of a block, whose copy is done.
        let rest = &unsafe { bytes_at(address, piece.len) }[self.sent..];
        Some(match is_spliced {
            true => streams.splice(peer, rest),
            false => streams.write(peer, &[IoSlice::new(rest)]),
        })
    }

    /// Handles a `CONSUMED`. Returns false if that many reports were not asked for.
    pub fn note_consumed(&mut self, reports: u64, pool: &mut SendPool) -> bool {
        if reports > self.reports_asked {
            return false;
        }
        while let Some(&(index, _)) = self.spliced.front().filter(|next| next.1 <= reports) {
            self.spliced.pop_front();
            pool.end_splice(&mut self.share, index);
        }
        true
    }

    /// Removes the first `bytes` bytes, and frees the blocks that they were in.
    fn consume(&mut self, mut bytes: usize, pool: &mut SendPool) {
        self.bytes -= bytes;
        let mut inline = 0;
        while let Some(piece) = self.pieces.front_mut() {
            let taken = bytes.min(piece.len - self.sent);
            bytes -= taken;
            match piece.source {
                Source::Inline => {
                    inline += taken;
                    piece.len -= taken;
                }
                _ => self.sent += taken,
            }
            if self.sent < piece.len {
                break;
            } else if let Source::Block { index, .. } | Source::Frame { index, .. } = piece.source {
                pool.give_back(&mut self.share, index);
            }
            self.pieces.pop_front();
            self.sent = 0;
        }
        self.inline.drain(..inline);
    }

    /// Drops what has not been sent. The blocks in `spliced` are never used again: a peer that was only
    /// frozen may yet read them, and the signal behind them.
    pub fn clear(&mut self, gpu: &mut GpuStaging) {
        self.consume(self.bytes, &mut gpu.pool);
        // A copy into a block that was just given back must not land on the block's next payload.
        gpu.copies.fence();
    }

    /// Copies what a channel's requests have yet to send out of their windows. Their frames must
    /// still be sent, since other lanes share the stream.
    #[cold]
    pub fn detach(&mut self, channel: u16) {
        for piece in &mut self.pieces {
            if let Source::Window(span, owner) = &piece.source
                && *owner == Some(channel)
            {
                // SAFETY: the span is live host memory.
                piece.source = Source::Saved(unsafe { bytes_at(span.address(), piece.len) }.into());
            }
        }
    }
}

/// # Safety
/// The range is host memory that outlives the slice, which is only ever copied from.
unsafe fn bytes_at<'a>(address: u64, len: usize) -> &'a [u8] {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts(address as *const u8, len) }
}
