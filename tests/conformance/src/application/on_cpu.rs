//! The application on the CPU backend and in the simulator.
//!
//! Only gin-rt can run a kernel's threads there. So it launches a wrapper, which ignores its own `Gin`
//! and runs the application's kernel with that of the handle.

use super::{Application, Arguments, KernelCall, STREAMS};
use crate::rank::Rank;
use gin_rt::device::prelude::*;
use gin_rt::{Graph, Grid, Stream};
use std::cell::RefCell;
use std::sync::Arc;

/// Runs the kernel whose `Arc<dyn Arguments>` is at `address`.
#[kernel]
fn wrapper(_gin: Gin, address: usize) -> Result<(), Fault> {
    // SAFETY: only `CpuApplication::launch` launches this, and keeps the box until its streams are gone.
    unsafe { &*(address as *const Arc<dyn Arguments>) }.run_thread();
    Ok(())
}

/// Streams of gin-rt's that stand in for the application's own.
pub struct CpuApplication {
    streams: Vec<Stream>,
    graph: Option<Graph>,
    /// What the wrappers point to. The boxes keep those addresses fixed.
    #[allow(clippy::vec_box, clippy::redundant_allocation)]
    launched: RefCell<Vec<Box<Arc<dyn Arguments>>>>,
}

impl CpuApplication {
    pub fn new(rank: &Rank) -> gin_rt::Result<Self> {
        let streams = (0..STREAMS).map(|_| rank.new_stream()).collect::<gin_rt::Result<_>>()?;
        Ok(Self { streams, graph: None, launched: RefCell::default() })
    }
}

impl Application for CpuApplication {
    fn launch(&self, stream: usize, call: &KernelCall) {
        let arguments = Box::new(call.arguments.clone());
        let address = (&raw const *arguments).expose_provenance();
        self.launched.borrow_mut().push(arguments);
        let mut grid = Grid::new(call.blocks as usize, call.threads.map(|extent| extent as usize));
        if !call.is_cooperative {
            grid = grid.independent_blocks();
        }
        self.streams[stream].launch::<wrapper>(grid, (address,)).expect(call.entry);
    }

    fn capture(&mut self, calls: &[&KernelCall]) {
        let graph = self.streams[0].capture(|| {
            for call in calls {
                self.launch(0, call);
            }
            Ok(())
        });
        self.graph = Some(graph.unwrap());
    }

    fn replay(&self, stream: usize) {
        self.streams[stream].replay(self.graph.as_ref().unwrap()).unwrap();
    }

    fn synchronize(&self) -> gin_rt::Result<()> {
        let mut outcome = Ok(());
        for stream in &self.streams {
            outcome = outcome.and(stream.synchronize());
        }
        outcome
    }
}
