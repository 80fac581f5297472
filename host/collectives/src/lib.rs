//! The plans of gin-rt's collectives. Programs use them as `gin_rt::collectives`.
//!
//! | Module | Plan | Kernels |
//! |---|---|---|
//! | `standard` | [`Standard`]: all-to-all, allgather, broadcast and the reductions | `ptx/standard` |
//! | `moe` | [`Moe`]: dispatch and combine | `ptx/moe` |
//! | `halo`, `pencil` | [`Halo`] and [`Pencils`], both built on `regions` | `ptx/regions` |
//!
//! All the logic is untyped: it takes bytes and an element type at run time. The generic calls are thin
//! wrappers, and bindings to other languages call the `Untyped` types and `_untyped` methods.
//!
//! # What a new collective implements
//!
//! A collective is a *kernel*, in a crate of its own under `ptx/`, and a *plan* here, which owns the kernel's
//! memory and signals. Both use only the public API of `gin-device` and `gin-host`.
//!
//! 1. **The plan's constructor** is collective. It starts with [`plan::check_members_agree`], loads the
//!    kernel, reserves signals, makes windows, and ends with a [`PlanCalls`](gin_host::PlanCalls).
//! 2. **Each call** checks its arguments, describes itself in a line of text, and queues its launches through
//!    the `PlanCalls`. It does not wait or allocate, so that it can be captured in a graph.
//! 3. **The kernel** counts the plan's calls on the device, so that replays count too. It puts the call's
//!    flag or signature into what it sends, and waits through
//!    [`CollectiveCall::wait`](gin_device::collective::CollectiveCall::wait). Members that make different
//!    calls then get a `Mismatch` that quotes both, with no more code.
//! 4. **Consecutive calls** have no barrier between them, so a fast member must not overwrite what a slow one
//!    still reads. And a call must finish even if only one of its blocks fits on the GPU.
//!
//! This collective gives every member the root's number:
//!
//! ```
//! use gin_collectives::plan;
//! use gin_device::collective::{CallLabel, CollectiveCall, Needs};
//! use gin_device::prelude as device;
//! use gin_device::prelude::{Fault, Gin, Group, Packet, kernel};
//! use gin_host::{Buffer, CallCounter, Communicator, Grid, PlanCalls, Result, Stream, Team, Window};
//!
//! #[kernel]
//! fn share_number(
//!     gin: Gin,
//!     team: device::Team,
//!     inbox: device::Window<Packet>,
//!     counter: device::Buffer<u64>,
//!     record: device::Buffer<u64>,
//!     label: CallLabel,
//!     root: usize,
//!     value: device::Buffer<u32>,
//! ) -> core::result::Result<(), Fault> {
//!     let number = (counter.load(0)? >> 32) as u32;
//!     counter.store(0, u64::from(number.wrapping_add(1)) << 32)?;
//!     let call = CollectiveCall { label, number, record };
//!     // Every member hears from every other, so none gets more than one call ahead, and two sets of
//!     // places are enough.
//!     let place = |member: usize| number as usize % 2 * team.size() + member;
//!     let packet = Packet::new(value.load(0)?, call.flag());
//!     for peer in team.world_ranks() {
//!         gin.put_value(gin.thread(), peer, inbox, place(team.rank()), packet)?;
//!     }
//!     for (member, peer) in team.world_ranks().enumerate() {
//!         let wait = |gin: Gin| gin.wait_packet(peer, inbox, place(member), call.flag());
//!         let theirs = call.wait(gin, (peer, Needs::ThisCall), true, wait)?;
//!         if member == root {
//!             value.store(0, theirs)?;
//!         }
//!     }
//!     Ok(())
//! }
//!
//! struct ShareNumber {
//!     team: Team,
//!     inbox: Window<Packet>,
//!     counter: Buffer<u64>,
//!     calls: PlanCalls,
//! }
//!
//! impl ShareNumber {
//!     fn new(comm: &Communicator, team: &Team) -> Result<Self> {
//!         plan::check_members_agree(comm, team, "`ShareNumber`", "no options", Ok(()))?;
//!         // On a GPU, `comm.load_kernels` comes here. `build.rs` and `kernels.rs` provide the PTX.
//!         let inbox = comm.window(2 * team.size())?;
//!         let counter = plan::share_outcome(comm, comm.buffer::<u64>(1))?;
//!         let calls = PlanCalls::new(comm, team, CallCounter::word(&counter, 0));
//!         Ok(Self { team: team.clone(), inbox, counter, calls: plan::share_outcome(comm, calls)? })
//!     }
//!
//!     fn share(&self, stream: &Stream, value: &Buffer<u32>, root: usize) -> Result<()> {
//!         let Self { team, inbox, counter, calls } = self;
//!         let call = calls.describe(format_args!("`share` with root {root}"));
//!         let args = (team, inbox, counter, calls.record(), call.label(), root, value);
//!         calls.launch::<share_number>(stream, &call, Grid::new(1, 1), args)
//!     }
//! }
//!
//! fn main() -> Result<()> {
//!     gin_rt::run_local(2, &gin_rt::Config::default(), |comm| {
//!         let plan = ShareNumber::new(comm, &comm.world()?)?;
//!         let value = comm.buffer_from(&[10 + comm.rank() as u32])?;
//!         plan.share(comm.stream(), &value, 1)?;
//!         comm.stream().synchronize()?;
//!         assert_eq!(value.to_vec()?, [11]);
//!
//!         plan.share(comm.stream(), &value, comm.rank())?;
//!         let error = comm.stream().synchronize().unwrap_err();
//!         assert!(error.to_string().contains("rank 0 called `share` with root 0, but rank 1"));
//!         comm.host_barrier()
//!     })?;
//!     Ok(())
//! }
//! ```
//!
//! To ship it, add its kernel crate to `build.rs` and `kernels.rs`, export its plan from `gin_rt::collectives`,
//! and test it in `tests/collectives` against a sequential reference, on every path and in the simulator.

mod element;
mod halo;
mod kernels;
mod moe;
mod pencil;
pub mod plan;
mod ranges;
mod regions;
mod standard;

pub use halo::{Halo, HaloOptions, Neighbour, PendingHalo};
pub use kernels::KERNELS;
pub use moe::{
    Combining, Dispatched, Dispatching, Moe, MoeOptions, RowCopies, RowLayout, ScaleFormat,
    TokenFormat, Tokens, TopK, UntypedMoe,
};
pub use pencil::{
    Axis, PencilOptions, Pencils, Transpose, TransposeReport, TransposeTimes, UntypedPencils,
};
pub use regions::{Domain, Receive};
pub use standard::{
    Number, Operand, OperandAt, PointToPoint, PointToPointOptions, ReduceOp, Standard,
    StandardOptions, Transfer, UntypedOperand,
};
