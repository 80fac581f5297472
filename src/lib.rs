//! GPU-initiated networking: kernels written in Rust issue puts, gets and signals, and a proxy thread
//! carries them out over InfiniBand, RoCE or TCP. Within a node, the kernel copies by itself.
//!
//! This crate is the host's side. Kernels live in a `#![no_std]` crate that depends on `gin-device`,
//! which is also here as [`device`].
//!
//! ```
//! use gin_rt::device::prelude::{Fault, Gin, Signal, Window, kernel};
//! use gin_rt::{Config, Grid};
//!
//! #[kernel]
//! fn greet(gin: Gin, inbox: Window<u32>) -> Result<(), Fault> {
//!     const HELLO: Signal = Signal::new(0);
//!     let (me, peer) = (gin.thread(), 1 - gin.rank());
//!     gin.put_value_signal(me, peer, inbox, 0, 100 + gin.rank() as u32, HELLO)?;
//!     gin.wait_next_from(me, peer, HELLO)
//! }
//!
//! fn main() -> gin_rt::Result<()> {
//!     let received = gin_rt::run_local(2, &Config::default(), |comm| {
//!         let inbox = comm.window::<u32>(1)?;
//!         comm.run::<greet>(Grid::new(1, 1), (&inbox,))?;
//!         inbox.to_vec()
//!     })?;
//!     assert_eq!(received, [[101], [100]]);
//!     Ok(())
//! }
//! ```
//!
//! The argument list is checked when the program is compiled:
//!
//! ```compile_fail,E0277
//! # use gin_rt::device::prelude::{Fault, Gin, Window, kernel};
//! #[kernel]
//! fn scale(gin: Gin, data: Window<f32>) -> Result<(), Fault> { Ok(()) }
//!
//! fn launch(comm: &gin_rt::Communicator, integers: &gin_rt::Window<u32>) -> gin_rt::Result<()> {
//!     comm.run::<scale>(gin_rt::Grid::new(1, 1), (integers,))
//! }
//! ```
//!
//! [`simulate`] runs the same kernels on a hostile network in a test, and reports their races and deadlocks.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | [`Backend::Cuda`]. Without it, kernels run on the CPU. |
//! | `verbs` | [`Transport::Verbs`]. Without it, nodes talk over TCP. |

#[cfg(feature = "command")]
#[doc(hidden)]
pub mod command;
#[doc(hidden)]
pub mod launcher;
mod local;
#[cfg(feature = "command")]
#[doc(hidden)]
pub mod report;

#[doc(hidden)]
pub use gin_host::Goodbye;
pub use gin_host::{
    AnyWindow, Arg, Args, Backend, Buffer, Bytes, Communicator, CompletionError, Config, DataType,
    DeviceHandle, Dims, Error, ErrorKind, ErrorReader, ErrorRecord, ForeignKernel, Graph, Grid,
    HangReport, Job, KernelFault, Kernels, Launch, LinkLayer, Memory, Monitor, Params, Placement,
    ProxyCpus, RequestKind, Result, RingState, Route, Setup, SignalState, Signals, Status, Stream,
    Team, Transport, UntypedBuffer, UntypedWindow, Window, include_kernels,
};
pub use gin_sim::simulate;
pub use local::run_local;

/// Collectives, written as kernels on the public device API.
///
/// Each has a *plan*, which all ranks of a communicator make together, each for its own [`Team`].
/// A plan's calls only queue work on a [`Stream`], so they can be captured in a graph, and they
/// need no barrier between them.
pub mod collectives {
    #[doc(hidden)]
    pub use gin_collectives::KERNELS;
    pub use gin_collectives::{
        Axis, Combining, Dispatched, Dispatching, Domain, Halo, HaloOptions, Moe, MoeOptions,
        Neighbour, Number, Operand, OperandAt, PencilOptions, Pencils, PendingHalo, PointToPoint,
        PointToPointOptions, Receive, ReduceOp, RowCopies, RowLayout, ScaleFormat, Standard,
        StandardOptions, TokenFormat, Tokens, TopK, Transfer, Transpose, TransposeReport,
        TransposeTimes, UntypedMoe, UntypedOperand, UntypedPencils,
    };
}

/// A deterministic simulator that finds the bugs in a collective.
pub mod sim {
    pub use gin_sim::{
        Finding, FindingKind, KernelThread, LinkModel, Moment, Party, RacedMemory, Simulation,
        simulate,
    };
}

/// What a kernel calls: all of the `gin-device` crate, for a program that does not depend on it.
pub mod device {
    pub use gin_device::kernel_of_gin_rt as kernel;
    #[doc(no_inline)] // Inlined, it would list names that `gin-device` hides.
    pub use gin_device::*;

    /// Everything that a typical kernel needs.
    pub mod prelude {
        pub use super::kernel;
        #[doc(no_inline)]
        pub use gin_device::prelude::*;
    }
}

/// Makes doctests of the Rust in the README and the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident)*) => {$(
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            mod $page {}
        )*};
    }

    pages!(collectives concepts configuration failures host kernels);
    pages!(launching moe moe_layouts ordering simulator troubleshooting);

    #[doc = include_str!("../README.md")]
    mod readme {}
}

/// The PTX of `gin-kernels`.
#[doc(hidden)]
pub static SHIPPED_KERNELS: Kernels = include_kernels!("gin-kernels");
