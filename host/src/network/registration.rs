//! Registering memory with a fabric, so that all ranks can reach it. Windows and signal tables take
//! the same steps:
//!
//! 1. [`OfferedMemory::new`] registers this rank's copy, which gives its key.
//! 2. [`share_keys`] gives every rank all the keys.
//! 3. [`Registration::attach`] turns them into a region that the transport can address.
//! 4. The caller makes one more exchange, and keeps the `Registration` until that has returned. Until
//!    then a peer may still be attaching this rank's copy.

use super::control::{Control, Step};
use gin_base::error::Result;
use gin_proxy::{Allocation, Fabric, Offer, Transport, Usage};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;

/// All ranks' copies of some registered memory, as the transport of the fabric `F` addresses them.
pub type Region<F> = <<F as Fabric>::Transport as Transport>::Region;

/// This rank's copy, once it is registered locally.
pub struct OfferedMemory<F: Fabric> {
    pub offer: Offer<F::Held>,
    pub allocation: Arc<Allocation>,
}

impl<F: Fabric> OfferedMemory<F> {
    pub fn new(fabric: &F, allocation: Arc<Allocation>, usage: Usage) -> Result<Self> {
        Ok(Self { offer: fabric.offer(&allocation, usage)?, allocation })
    }
}

/// This rank's copy, with the keys of all ranks' copies.
pub struct Registration<F: Fabric> {
    pub own: OfferedMemory<F>,
    /// By rank.
    pub keys: Vec<Vec<u8>>,
}

impl<F: Fabric> Registration<F> {
    pub fn attach(&self, fabric: &F) -> Result<Region<F>> {
        Ok(fabric.attach(&self.own.offer.held, &self.keys)?)
    }
}

/// Collective: exchanges the keys, or fails on all ranks if `own` is an error on any. What `describe`
/// says of each rank's copy travels with its key, and comes back by rank.
pub fn share_keys<F: Fabric, T: Serialize + DeserializeOwned>(
    control: &dyn Control,
    step: Step,
    own: Result<OfferedMemory<F>>,
    describe: impl FnOnce(&Allocation) -> T,
) -> Result<(Registration<F>, Vec<T>)> {
    let message = |own: &OfferedMemory<F>| (own.offer.key.clone(), describe(&own.allocation));
    let (own, messages) = control.share(step, own, message)?;
    let (keys, descriptions) = messages.into_iter().unzip();
    Ok((Registration { own, keys }, descriptions))
}
