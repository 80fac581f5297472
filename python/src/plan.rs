//! [`Plan`]: a collective's plan, as a Python class holds it.

use crate::errors::invalid;
use crate::handle::{Handle, PlanSlot};
use crate::rank::Rank;
use crate::waits::lock;
use gin_rt::{Communicator, Result};
use pyo3::prelude::*;
use std::any::Any;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

/// A plan of type `T`, which ends when this is dropped or when its communicator is closed.
pub struct Plan<T> {
    slot: Arc<PlanSlot>,
    pub handle: Arc<Handle>,
    plan: PhantomData<fn() -> T>,
}

impl<T: Any + Send + Sync> Plan<T> {
    /// Collective: makes the plan, without the GIL.
    pub fn new(
        py: Python,
        handle: &Arc<Handle>,
        make: impl FnOnce(&Communicator) -> Result<T> + Send,
    ) -> PyResult<Self> {
        let plan = handle.open()?.allocating(py, make)?;
        let slot: Arc<PlanSlot> = Arc::new(Mutex::new(Some(Arc::new(plan))));
        handle.add_plan(&slot);
        Ok(Self { slot, handle: handle.clone(), plan: PhantomData })
    }

    /// The communicator and the plan, unless either has been closed.
    pub fn open(&self) -> PyResult<(Arc<Rank>, Arc<T>)> {
        let rank = self.handle.open()?;
        let plan = lock(&self.slot).clone();
        let Some(Ok(plan)) = plan.map(Arc::downcast) else { invalid!("the plan has been closed") };
        Ok((rank, plan))
    }

    /// Drops the plan. Queued work and tensors keep the memory that they use.
    pub fn close(&self, py: Python) {
        let plan = lock(&self.slot).take();
        py.detach(|| drop(plan));
    }
}
