//! Send and receive, as methods of Python's `Communicator`.

use crate::communicator::Communicator;
use crate::errors::invalid;
use crate::operands::Elements;
use crate::rank::Rank;
use crate::tensor::Tensor;
use crate::windows::Lent;
use gin_rt::collectives::{PointToPoint, PointToPointOptions, Transfer};
use pyo3::prelude::*;

/// A send or a receive whose arguments have been checked.
struct Message {
    is_send: bool,
    memory: Lent,
    elements: Elements,
    peer: usize,
    tag: u64,
}

/// An item of a batch: a tensor, a peer, and perhaps a tag.
#[derive(FromPyObject)]
enum Item<'py> {
    Plain(Bound<'py, PyAny>, usize),
    Tagged(Bound<'py, PyAny>, usize, u64),
}

impl Message {
    fn new(rank: &Rank, is_send: bool, item: &Item) -> PyResult<Self> {
        let (tensor, peer, tag) = match item {
            Item::Plain(tensor, peer) => (tensor, *peer, 0),
            Item::Tagged(tensor, peer, tag) => (tensor, *peer, *tag),
        };
        rank.check_rank(peer)?;
        let read = if is_send { Tensor::input } else { Tensor::output };
        let tensor = read(tensor, "tensor")?;
        Ok(Self {
            is_send,
            memory: rank.lend(&tensor)?,
            elements: Elements::to_copy(&tensor),
            peer,
            tag,
        })
    }

    fn transfer(&self) -> Transfer<'_> {
        let Elements { count, data_type, .. } = self.elements;
        let make = if self.is_send { Transfer::send_untyped } else { Transfer::receive_untyped };
        make(self.memory.operand(), count, data_type, self.peer).tag(self.tag)
    }
}

impl Rank {
    /// Collective: makes the plan for send and receive, unless it exists.
    fn prepare_point_to_point(&self, py: Python) -> PyResult<&PointToPoint> {
        if let Some(plan) = self.point_to_point.get() {
            return Ok(plan);
        }
        self.check_not_capturing(py, "call `prepare_send_recv`")?;
        let options = PointToPointOptions::default();
        let plan = self.allocating(py, |comm| PointToPoint::new(comm, &comm.world()?, &options))?;
        Ok(self.point_to_point.get_or_init(|| plan))
    }

    /// Queues the messages, which make progress together.
    fn queue_messages(&self, py: Python, messages: &[Message]) -> PyResult<()> {
        let own = self.comm.rank();
        // Making the plan takes all ranks. Only with two of them does a message show that all are coming.
        let are_all_coming = match self.comm.world_size() {
            1 => true,
            2 => messages.iter().any(|message| message.peer != own),
            _ => false,
        };
        if self.point_to_point.get().is_none() && !are_all_coming {
            invalid!(
                "all ranks must call `prepare_send_recv` before any of them sends or receives"
            );
        }
        let plan = self.prepare_point_to_point(py)?;
        self.queue(py, |stream| {
            plan.batch(stream, &Vec::from_iter(messages.iter().map(Message::transfer)))
        })
    }
}

#[pymethods]
impl Communicator {
    /// Collective: allocates what `send`, `recv` and `send_recv` need. Two ranks can do without this call.
    fn prepare_send_recv(&self, py: Python) -> PyResult<()> {
        self.handle.open()?.prepare_point_to_point(py).map(drop)
    }

    /// Sends `tensor` to the next `recv` of `peer`, which must have the same length, type and tag.
    #[pyo3(signature = (tensor, peer, tag = 0))]
    fn send(&self, py: Python, tensor: Bound<PyAny>, peer: usize, tag: u64) -> PyResult<()> {
        let rank = self.handle.open()?;
        let item = Item::Tagged(tensor, peer, tag);
        rank.queue_messages(py, &[Message::new(&rank, true, &item)?])
    }

    /// Receives the next message of `peer` into `tensor`, and returns that.
    #[pyo3(signature = (tensor, peer, tag = 0))]
    fn recv<'py>(
        &self,
        tensor: Bound<'py, PyAny>,
        peer: usize,
        tag: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let rank = self.handle.open()?;
        let message = Message::new(&rank, false, &Item::Tagged(tensor.clone(), peer, tag))?;
        rank.queue_messages(tensor.py(), &[message])?;
        Ok(tensor)
    }

    /// Makes sends and receives that progress together, as in an NCCL group. Each is `(tensor, peer)` or
    /// `(tensor, peer, tag)`.
    fn send_recv(&self, py: Python, sends: Vec<Item>, recvs: Vec<Item>) -> PyResult<()> {
        let rank = self.handle.open()?;
        let mut messages = Vec::with_capacity(sends.len() + recvs.len());
        for item in &sends {
            messages.push(Message::new(&rank, true, item)?);
        }
        for item in &recvs {
            messages.push(Message::new(&rank, false, item)?);
        }
        if messages.is_empty() { Ok(()) } else { rank.queue_messages(py, &messages) }
    }
}
