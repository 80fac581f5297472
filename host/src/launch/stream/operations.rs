//! The host's puts, gets, signals and waits. Each batch of them is a launch of one small kernel.

use super::Stream;
use crate::launch::{Arg, Binder, Call, Grid};
use crate::memory::{Hold, Storage, UntypedWindow, Window};
use crate::runtime::shared::HALT_WORDS;
use bytemuck::Pod;
use gin_base::error::{Result, fail};
use gin_device::Signal;
use gin_host_kernel::{BATCH, GRAPHS_WORD, Operation, Operations, Place, host_operations, kind};
use gin_proxy::Allocation;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::thread;

/// Direct copies get a block for each this many bytes, up to `MAX_BLOCKS`.
const BYTES_PER_BLOCK: u64 = 64 << 10;
const MAX_BLOCKS: u64 = 64;
const COPYING_THREADS: usize = 256;

/// Host operations that are submitted together: a group's, or a single one.
#[derive(Default)]
pub(super) struct Batch {
    /// The puts and gets.
    transfers: Vec<Operation>,
    /// The signals and waits. They run after all the transfers, so a signal covers every put before it.
    others: Vec<Operation>,
    /// The windows that the transfers use.
    windows: Vec<Hold>,
}

/// The runtime's halt words, as the kernel's argument.
struct HaltWords<'a>(&'a Allocation);

impl Arg<gin_device::Buffer<u32>> for HaltWords<'_> {
    fn bind(self, _: &mut Binder) -> Result<gin_device::Buffer<u32>> {
        // SAFETY: aligned words, which every launch keeps with its runtime.
        Ok(unsafe { gin_device::Buffer::from_raw_parts(self.0.kernel_address() as _, HALT_WORDS) })
    }
}

/// Up to `BATCH` operations whose windows the launch keeps, as the kernel's argument.
struct Chunk<'a> {
    operations: &'a [Operation],
    windows: &'a [Hold],
}

impl Arg<Operations> for Chunk<'_> {
    fn bind(self, binder: &mut Binder) -> Result<Operations> {
        binder.kept.extend(self.windows.iter().map(|hold| hold.0.clone()));
        let mut padded = [Operation::default(); BATCH];
        padded[..self.operations.len()].copy_from_slice(self.operations);
        // SAFETY: `Stream::place` described the windows and checked their owner, and the launch now
        // keeps them.
        Ok(unsafe { Operations::new(padded) })
    }
}

impl Stream {
    /// Queues a copy of the elements `range` of this rank's `from` to `peer`'s copy of `to`, from
    /// element `start` on. Later work on the stream finds it visible at the peer.
    ///
    /// The host's operations have a context of their own, so a signal that is queued later on this
    /// stream, or in the same group, covers the put.
    #[track_caller]
    pub fn put<T: Pod>(
        &self,
        peer: usize,
        to: &Window<T>,
        start: usize,
        from: &Window<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        self.put_untyped(peer, to.untyped(), start, from.untyped(), range)
    }

    /// As [`put`](Self::put), between windows whose elements have the same size.
    #[track_caller]
    pub fn put_untyped(
        &self,
        peer: usize,
        to: &UntypedWindow,
        start: usize,
        from: &UntypedWindow,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        self.check_rank(peer)?;
        let element_size = common_element_size(to, from)?;
        let (first, len) = resolve(range, from.len());
        let local = self.place(from, self.runtime.rank(), first, len)?;
        let remote = self.place(to, peer, start, len)?;
        let put =
            Operation { local, remote, ..operation(kind::PUT, peer, (len * element_size) as u64) };
        self.add(put, &[&to.storage, &from.storage])
    }

    /// Queues a copy of the elements `range` of `peer`'s copy of `from` to this rank's `to`, from
    /// element `start` on. Later work on the stream finds the data there.
    #[track_caller]
    pub fn get<T: Pod>(
        &self,
        peer: usize,
        to: &Window<T>,
        start: usize,
        from: &Window<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        self.get_untyped(peer, to.untyped(), start, from.untyped(), range)
    }

    /// As [`get`](Self::get), between windows whose elements have the same size.
    #[track_caller]
    pub fn get_untyped(
        &self,
        peer: usize,
        to: &UntypedWindow,
        start: usize,
        from: &UntypedWindow,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        self.check_rank(peer)?;
        let element_size = common_element_size(to, from)?;
        let (first, len) = resolve(range, from.lens().nth(peer).unwrap_or(0));
        let local = self.place(to, self.runtime.rank(), start, len)?;
        let remote = self.place(from, peer, first, len)?;
        let get =
            Operation { local, remote, ..operation(kind::GET, peer, (len * element_size) as u64) };
        self.add(get, &[&to.storage, &from.storage])
    }

    /// Queues the addition of `amount` to `signal` at `peer`.
    #[track_caller]
    pub fn signal(&self, peer: usize, signal: Signal, amount: u64) -> Result<()> {
        self.add(self.on_signal(kind::SIGNAL, peer, signal, amount)?, &[])
    }

    /// Holds back later work until `sender` has added `count` to `signal` in all.
    #[track_caller]
    pub fn wait_from(&self, sender: usize, signal: Signal, count: u64) -> Result<()> {
        self.wait(kind::WAIT_FROM, sender, signal, count)
    }

    /// Holds back later work until `sender` has added `count` more than waits have consumed so far, and
    /// consumes that. Kernels' incremental waits consume the same count. It suits a graph, since every replay waits anew.
    #[track_caller]
    pub fn wait_more_from(&self, sender: usize, signal: Signal, count: u64) -> Result<()> {
        self.wait(kind::WAIT_MORE_FROM, sender, signal, count)
    }

    /// Holds back later work until the sum over all senders reaches `total`.
    #[track_caller]
    pub fn wait_total(&self, signal: Signal, total: u64) -> Result<()> {
        self.wait(kind::WAIT_TOTAL, 0, signal, total)
    }

    /// Holds back later work until the sum over all senders is `count` more than waits have
    /// consumed so far, and consumes that.
    #[track_caller]
    pub fn wait_more(&self, signal: Signal, count: u64) -> Result<()> {
        self.wait(kind::WAIT_MORE, 0, signal, count)
    }

    /// Holds back later work until every rank's stream has reached its barrier on `signal`, and all
    /// their earlier puts, on any context, are visible.
    #[track_caller]
    pub fn barrier(&self, signal: Signal) -> Result<()> {
        self.wait(kind::BARRIER, 0, signal, 0)
    }

    /// Runs `body`, and submits the puts, gets and signals that this thread makes on this stream together, so
    /// that they are under way at the same time. If it fails, none is submitted.
    ///
    /// A group, a wait or a launch inside it is an error.
    pub fn group(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        /// A guard that closes the group even if `body` fails or panics.
        struct CloseOnDrop<'a>(&'a Stream);
        impl Drop for CloseOnDrop<'_> {
            fn drop(&mut self) {
                let _closed = self.0.close_group();
            }
        }
        self.outside_group("another group")?
            .groups
            .insert(thread::current().id(), Batch::default());
        let _open = CloseOnDrop(self);
        body()?;
        self.submit_batch(self.close_group())
    }

    fn close_group(&self) -> Batch {
        self.state().groups.remove(&thread::current().id()).unwrap_or_default()
    }

    #[track_caller]
    fn wait(&self, kind: u64, sender: usize, signal: Signal, count: u64) -> Result<()> {
        drop(self.outside_group("a wait")?);
        self.add(self.on_signal(kind, sender, signal, count)?, &[])
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        match self.runtime.world_size() {
            world if rank >= world => fail!(InvalidInput, "there is no rank {rank} among {world}"),
            _ => Ok(()),
        }
    }

    fn on_signal(&self, kind: u64, peer: usize, signal: Signal, count: u64) -> Result<Operation> {
        self.check_rank(peer)?;
        let index = signal.index();
        let signals = self.runtime.shared.wiring.layout.numbered();
        if index >= signals {
            fail!(InvalidInput, "there is no signal {index} among {signals} (GIN_SIGNALS)");
        }
        Ok(Operation { signal: index as u64, ..operation(kind, peer, count) })
    }

    /// Describes element `start` of the window for the kernel. Fails unless `rank`'s copy has `len`
    /// elements from there.
    fn place(
        &self,
        window: &UntypedWindow,
        rank: usize,
        start: usize,
        len: usize,
    ) -> Result<Place> {
        window.check_owner(self.runtime.serial)?;
        let whole = window.lens().nth(rank).unwrap_or(0);
        if start > whole || len > whole - start {
            fail!(
                InvalidInput,
                "{len} elements from {start} are outside rank {rank}'s window of {whole}"
            );
        }
        let (copies, least_bytes) = window.copies();
        Ok(Place {
            address: window.storage.allocation.kernel_address(),
            bytes: window.byte_len() as u64,
            id: window.id.0.into(),
            copies,
            least_bytes,
            offset: (start * window.element().size()) as u64,
        })
    }

    /// Adds the operation to the calling thread's open group, or submits it at once if there is none.
    #[track_caller]
    fn add(&self, operation: Operation, windows: &[&Arc<Storage>]) -> Result<()> {
        self.runtime.note_call();
        self.check_not_inherited()?;
        let mut state = self.state();
        let mut alone = None;
        let batch = state
            .groups
            .get_mut(&thread::current().id())
            .unwrap_or_else(|| alone.insert(Batch::default()));
        if windows.is_empty() {
            batch.others.push(operation);
        } else {
            batch.transfers.push(operation);
        }
        for &window in windows {
            if !batch.windows.iter().any(|kept| Arc::ptr_eq(&kept.0, window)) {
                batch.windows.push(Hold::new(window));
            }
        }
        drop(state);
        alone.map_or(Ok(()), |batch| self.submit_batch(batch))
    }

    fn submit_batch(&self, Batch { mut transfers, mut others, windows }: Batch) -> Result<()> {
        let direct = transfers
            .iter()
            .filter(|transfer| self.runtime.shared.is_direct(transfer.peer as usize));
        let longest = direct.map(|transfer| transfer.count).max().unwrap_or(0);
        let blocks = longest.div_ceil(BYTES_PER_BLOCK).clamp(1, MAX_BLOCKS) as usize;
        let mut threads = if longest > 2048 { COPYING_THREADS } else { 32 };
        if !transfers.is_empty() {
            others.push(operation(kind::QUIET, 0, 0));
        }
        // A signal must follow the copies of all blocks, so then it goes in a launch of its own.
        if blocks > 1 {
            self.run(&std::mem::take(&mut transfers), Grid::new(blocks, threads), &windows)?;
            threads = 32;
        }
        transfers.append(&mut others);
        self.run(&transfers, Grid::new(1, threads), &windows)
    }

    /// Launches the host kernel as often as it takes to carry out `operations`.
    fn run(&self, operations: &[Operation], grid: Grid, windows: &[Hold]) -> Result<()> {
        let word_to_set = if self.queue.is_capturing()? { GRAPHS_WORD } else { self.halt_word };
        for operations in operations.chunks(BATCH) {
            let call = Call::new::<host_operations>(&self.runtime);
            let halted = HaltWords(&self.runtime.shared.halted);
            let words = [self.halt_word, word_to_set];
            let arguments = (halted, words, operations.len(), Chunk { operations, windows });
            self.submit(self.state(), call, None, grid.independent_blocks(), arguments)?;
        }
        Ok(())
    }
}

fn common_element_size(to: &UntypedWindow, from: &UntypedWindow) -> Result<usize> {
    let to = to.element().size();
    let from = from.element().size();
    if to != from {
        fail!(InvalidInput, "elements of {from} bytes cannot be copied to elements of {to}");
    }
    Ok(to)
}

fn operation(kind: u64, peer: usize, count: u64) -> Operation {
    Operation { kind, peer: peer as u64, count, ..Operation::default() }
}

/// The start and length of a range. A range that runs backwards gets a huge length, which `place` refuses.
fn resolve(range: impl RangeBounds<usize>, whole: usize) -> (usize, usize) {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => whole.max(start),
    };
    (start, end.wrapping_sub(start))
}
