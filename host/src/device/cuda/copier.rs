//! The proxies' copies to and from GPU memory.

use super::driver::{Context, Stream, call, hardware_queues, is_mapped, log_failure, newer};
use super::modules::Function;
use crate::error::Result;
use cust::sys;
use gin_host_kernel::gather::{
    Batch, LINGER_NS, MAX_COPIES, Mailbox, Order, Piece, SHARED_BYTES, THREADS,
};
use gin_proxy::{Allocation, Copier};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// One block copies this much with a single round of loads.
const PIECE: u64 = 7 * 16 * THREADS as u64;
/// The driver's own copy is as quick for more.
const MAX_GATHERED: u64 = 512 << 10;

/// A copy that shares a hardware queue with a waiting kernel's stream may never start. So a process's
/// proxies share a quarter of a GPU's queues, which is safe since copies wait for no kernel.
#[derive(Default)]
pub struct CopyStreams(Mutex<Vec<Arc<Stream>>>);

impl CopyStreams {
    fn streams(&self) -> MutexGuard<'_, Vec<Arc<Stream>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a stream, if there may be more. The driver deals queues in turn, to graphs too, so streams
    /// are made during set-up and not by the first copy.
    pub fn grow(&self, context: Context) -> Result<()> {
        let mut streams = self.streams();
        if streams.len() < hardware_queues().div_ceil(4).max(1) {
            streams.push(Arc::new(Stream::new(context, true)?));
        }
        Ok(())
    }

    /// A copier on the least used stream. `mailbox` is a zeroed `Mailbox` in pinned memory.
    pub fn copier(
        &self,
        context: Context,
        gather: Function,
        mailbox: Allocation,
    ) -> Result<Box<dyn Copier>> {
        let mut streams = self.streams();
        if streams.is_empty() {
            streams.push(Arc::new(Stream::new(context, true)?));
        }
        streams.sort_by_cached_key(Arc::strong_count);
        let (stream, batch) = (streams[0].clone(), Batch::default());
        Ok(Box::new(StreamCopier { stream, mailbox, gather, batch, gathered: 0, lingering: None }))
    }
}

/// The stream writes each mark to host memory, which is cheaper to
/// poll than an event.
struct StreamCopier {
    stream: Arc<Stream>,
    mailbox: Allocation,
    gather: Function,
    /// Its first `gathered` pieces have not been launched.
    batch: Batch,
    gathered: usize,
    /// When the stream's last work was launched, if that lingers and has had no order.
    lingering: Option<Instant>,
}

impl StreamCopier {
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the callers give a word of the mailbox, which is live host memory.
        unsafe { AtomicU64::from_ptr((self.mailbox.address() + offset as u64) as _) }
    }

    /// Gives a block that may be lingering its one order.
    fn order(&mut self, order: Order) {
        if self.lingering.take().is_some() {
            for (index, part) in bytemuck::cast::<_, [u32; 8]>(order).into_iter().enumerate() {
                let word = u64::from(self.batch.turn) << 32 | u64::from(part);
                // Partner: the acquire fence in the kernel's `await_order`.
                self.word(offset_of!(Mailbox, order) + 8 * index).store(word, Ordering::Release);
            }
        }
    }

    /// Launches the one piece that was gathered, with its mark.
    fn launch_alone(&mut self, mark: u64) -> Result<(), String> {
        let (now, Piece { to, from, len }) = (Instant::now(), self.batch.pieces[0]);
        let is_there = |since| now - since < Duration::from_nanos(LINGER_NS);
        self.batch.was_offered = self.lingering.is_some_and(is_there);
        self.order(if self.batch.was_offered { [to, from, len, mark] } else { Order::default() });
        // A lingering block would hold up copies that stream, or those of another proxy.
        let lingers = self.reached() >= self.batch.mark && Arc::strong_count(&self.stream) == 2;
        self.batch.turn = self.batch.turn.wrapping_add(lingers.into());
        (self.batch.mailbox, self.batch.mark, self.batch.lingers) =
            (self.mailbox.kernel_address(), mark, lingers);
        self.enqueue(|_| Ok(()))?;
        self.lingering = lingers.then_some(now);
        Ok(())
    }

    /// Queues what has been gathered, and then what `work` does.
    fn enqueue(&mut self, work: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<(), String> {
        self.order(Order::default());
        let (stream, blocks) = (self.stream.raw, std::mem::take(&mut self.gathered) as u32);
        let mut parameters = [(&raw mut self.batch).cast()];
        let queued = self.stream.context.with(|| {
            if blocks > 0 {
                let (kernel, parameters) = (self.gather.raw, parameters.as_mut_ptr());
                // SAFETY: the entry takes a batch, which the driver copies before it returns. Its
                // ranges were promised to `gather`.
                unsafe {
                    call!(sys::cuLaunchKernel(
                        kernel,
                        blocks,
                        1,
                        1,
                        THREADS,
                        1,
                        1,
                        SHARED_BYTES,
                        stream,
                        parameters,
                        std::ptr::null_mut()
                    ))
                }?;
            }
            work(stream)
        });
        (self.batch.mailbox, self.batch.was_offered, self.batch.lingers) = (0, false, false);
        queued.map_err(|error| error.to_string())
    }
}

impl Copier for StreamCopier {
    unsafe fn copy(&mut self, to: u64, from: u64, len: u64) -> Result<(), String> {
        // SAFETY: the caller keeps both ranges until the copy is done.
        self.enqueue(|stream| unsafe { call!(sys::cuMemcpyAsync(to, from, len as usize, stream)) })
    }

    unsafe fn gather(&mut self, to: u64, from: u64, len: u64) -> Result<(), String> {
        if len > MAX_GATHERED {
            // SAFETY: the caller's contract.
            return unsafe { self.copy(to, from, len) };
        }
        for at in (0..len).step_by(PIECE as usize) {
            if self.gathered == MAX_COPIES {
                self.enqueue(|_| Ok(()))?;
            }
            self.batch.pieces[self.gathered] =
                Piece { to: to + at, from: from + at, len: PIECE.min(len - at) };
            self.gathered += 1;
        }
        Ok(())
    }

    unsafe fn write(&mut self, to: u64, bytes: &[u8]) -> Result<(), String> {
        self.enqueue(|stream| match bytes.try_into().map(u64::from_le_bytes) {
            // SAFETY: the caller keeps the target. One store, behind a fence, is what a signal needs.
            Ok(word) if to.is_multiple_of(8) && is_mapped(to) => unsafe {
                call!(newer::cuStreamWriteValue64_v2(stream, to, word, 0))
            },
            // SAFETY: the caller keeps the target, and the driver stages pageable memory before it returns.
            _ => unsafe {
                call!(sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream))
            },
        })
    }

    fn mark(&mut self, mark: u64) -> Result<(), String> {
        if self.gathered == 1 {
            return self.launch_alone(mark);
        }
        self.batch.mark = mark;
        let progress = self.mailbox.kernel_address() + offset_of!(Mailbox, progress) as u64;
        // SAFETY: `drop` keeps the word until the stream is done. With no flags, a fence precedes the write.
        self.enqueue(|stream| unsafe {
            call!(newer::cuStreamWriteValue64_v2(stream, progress, mark, 0))
        })
    }

    fn reached(&mut self) -> u64 {
        // Partner: the fence before the stream's or the kernel's write of a mark.
        self.word(offset_of!(Mailbox, progress)).load(Ordering::Acquire)
    }
}

impl Drop for StreamCopier {
    fn drop(&mut self) {
        log_failure(self.stream.finish(|_| Ok(())));
    }
}
