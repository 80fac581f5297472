//! Puts, gets, signals and waits, as host operations on the current stream.

use crate::communicator::Communicator;
use crate::errors::invalid;
use crate::rank::Rank;
use crate::tensor::Tensor;
use crate::windows::Symmetric;
use gin_rt::device::Signal;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use std::sync::Arc;

/// One copy between a symmetric tensor of this rank's and one of a peer's. Offsets are bytes in their windows.
struct Transfer {
    local: Arc<Symmetric>,
    local_offset: usize,
    remote: Arc<Symmetric>,
    remote_offset: usize,
    bytes: usize,
}

impl Transfer {
    /// Whether, within one rank, it would read bytes that it changes. They are copied in no fixed order.
    fn overlaps_itself(&self) -> bool {
        let distance = self.local_offset.abs_diff(self.remote_offset);
        Arc::ptr_eq(&self.local, &self.remote) && (1..self.bytes).contains(&distance)
    }
}

/// Which of a transfer's two tensors is the peer's.
#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Put,
    Get,
}

/// The items of a list or a tuple, or else the one value.
fn one_or_many<'py>(value: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        value.extract()
    } else {
        Ok(vec![value.clone()])
    }
}

/// Checks the arguments of a put or a get, and returns its transfers that are not empty.
fn transfers(
    rank: &Rank,
    direction: Direction,
    peer: usize,
    dst: &Bound<PyAny>,
    src: &Bound<PyAny>,
    offset: Option<&Bound<PyAny>>,
) -> PyResult<Vec<Transfer>> {
    rank.check_rank(peer)?;
    let dsts = one_or_many(dst)?;
    let srcs = one_or_many(src)?;
    let offsets = offset.map(one_or_many).transpose()?;
    if dsts.len() != srcs.len() || offsets.as_ref().is_some_and(|it| it.len() != srcs.len()) {
        invalid!(
            "`dst`, `src` and any `offset` must be lists of the same length, or single values"
        );
    }
    let mut transfers = Vec::with_capacity(srcs.len());
    for (index, (dst, src)) in dsts.iter().zip(&srcs).enumerate() {
        let dst = Tensor::output(dst, "dst")?;
        let src = Tensor::input(src, "src")?;
        src.check_dtype(dst.dtype)?;
        if offsets.is_none() && dst.len() != src.len() {
            invalid!("`dst` has {} elements, but `src` has {}", dst.len(), src.len());
        }
        let (local, remote) = if direction == Direction::Put { (src, dst) } else { (dst, src) };
        if local.len() == 0 {
            continue;
        }
        let skipped: usize = offsets.as_ref().map_or(Ok(0), |it| it[index].extract())?;
        let local_window = rank.symmetric(&local)?;
        let remote_window = rank.symmetric(&remote)?;
        if remote.len() == 0 && !remote_window.addresses().is_empty() {
            invalid!(
                "`{}` is an empty slice, which names no place; pass the whole tensor and an `offset`",
                remote.name
            );
        }
        let size = remote.dtype.size();
        let first = remote_window.offset_at(peer, remote.place()?);
        let room = (remote_window.window.byte_lens()[peer] as usize).saturating_sub(first) / size;
        if skipped > room || local.len() > room - skipped {
            invalid!(
                "{} elements from {skipped} are outside rank {peer}'s `{}`, which has {room}",
                local.len(),
                remote.name
            );
        }
        let transfer = Transfer {
            local_offset: local_window.offset_at(rank.comm.rank(), local.address),
            local: local_window,
            remote: remote_window,
            remote_offset: first + skipped * size,
            bytes: local.bytes(),
        };
        if peer == rank.comm.rank() && transfer.overlaps_itself() {
            invalid!("`dst` and `src` overlap, and `peer` is this rank");
        }
        transfers.push(transfer);
    }
    Ok(transfers)
}

#[pymethods]
impl Communicator {
    /// Copies `src` to `peer`'s copy of `dst`, and then adds one to its `signal`, if that is given.
    /// Both are symmetric tensors, views of them, or lists of those.
    #[pyo3(signature = (peer, dst, src, *, offset = None, signal = None))]
    fn put(
        &self,
        peer: usize,
        dst: &Bound<PyAny>,
        src: &Bound<PyAny>,
        offset: Option<&Bound<PyAny>>,
        signal: Option<usize>,
    ) -> PyResult<()> {
        let rank = self.handle.open()?;
        let transfers = transfers(&rank, Direction::Put, peer, dst, src, offset)?;
        rank.queue(dst.py(), |stream| {
            stream.group(|| {
                for put in &transfers {
                    let range = put.local_offset..put.local_offset + put.bytes;
                    stream.put_untyped(
                        peer,
                        &put.remote.window,
                        put.remote_offset,
                        &put.local.window,
                        range,
                    )?;
                }
                signal.map_or(Ok(()), |signal| stream.signal(peer, Signal::new(signal), 1))
            })
        })
    }

    /// Copies `peer`'s copy of `src` to `dst`. Both are symmetric tensors, views of them, or lists of those.
    #[pyo3(signature = (peer, dst, src, *, offset = None))]
    fn get(
        &self,
        peer: usize,
        dst: &Bound<PyAny>,
        src: &Bound<PyAny>,
        offset: Option<&Bound<PyAny>>,
    ) -> PyResult<()> {
        let rank = self.handle.open()?;
        let transfers = transfers(&rank, Direction::Get, peer, dst, src, offset)?;
        rank.queue(dst.py(), |stream| {
            stream.group(|| {
                for get in &transfers {
                    let range = get.remote_offset..get.remote_offset + get.bytes;
                    stream.get_untyped(
                        peer,
                        &get.local.window,
                        get.local_offset,
                        &get.remote.window,
                        range,
                    )?;
                }
                Ok(())
            })
        })
    }

    /// Adds `amount` to `peer`'s `signal`. A rank that sees it also sees this stream's earlier puts.
    #[pyo3(signature = (peer, signal, amount = 1))]
    fn signal(&self, py: Python, peer: usize, signal: usize, amount: u64) -> PyResult<()> {
        self.handle.open()?.queue(py, |stream| stream.signal(peer, Signal::new(signal), amount))
    }

    /// Holds back later work until `peer` has added `count` more to `signal` than earlier waits have consumed.
    /// With `None` for `peer`, the additions of all ranks count.
    #[pyo3(signature = (peer, signal, count = 1))]
    fn wait(&self, py: Python, peer: Option<usize>, signal: usize, count: u64) -> PyResult<()> {
        // Signals wrap around, so a larger count would seem to have been reached.
        if i64::try_from(count).is_err() {
            invalid!("`count` must be below 2**63, not {count}");
        }
        let signal = Signal::new(signal);
        self.handle.open()?.queue(py, |stream| match peer {
            Some(peer) => stream.wait_more_from(peer, signal, count),
            None => stream.wait_more(signal, count),
        })
    }
}
