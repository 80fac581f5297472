//! The operations of [`Gin`](crate::Gin), a file for each family.

mod barrier;
mod count;
mod counter;
mod direct;
mod flush;
mod grid_sync;
mod issuer;
mod operation;
mod packets;
mod rows;
mod signal;
mod transfer;
mod wait;

pub use counter::Counter;
pub use flush::PendingFlush;
pub use issuer::Issuer;
pub use packets::Packet;
pub use rows::Strided;
pub use signal::{Signal, SignalUpdate};

use crate::fault::{Fault, Site};
use crate::group::Group;

/// Has one member of `group` do `work`, after everyone's earlier accesses and before their later
/// ones, and gives everyone the result.
#[inline(always)]
fn by_leader(
    group: impl Group,
    site: Site,
    work: impl FnOnce() -> Result<(), Fault>,
) -> Result<(), Fault> {
    let leads = group.meet(site)?.leads;
    group.agree(site, if leads { work() } else { Ok(()) })
}
