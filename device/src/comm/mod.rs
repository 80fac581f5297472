//! The operations of [`Gin`](crate::Gin), a file for each family.

mod barrier;
mod count;
mod counter;
mod direct;
mod flush;
mod grid_sync;
mod issuer;
mod operation;
mod packet_vectors;
mod packets;
mod rows;
mod signal;
mod transfer;
mod wait;

pub use counter::Counter;
pub use flush::PendingFlush;
pub use issuer::Issuer;
pub use packet_vectors::{PacketReceiver, PacketSender};
pub use rows::Strided;
pub use signal::{Signal, SignalUpdate};

use crate::call::{CallSite, GroupCall};
use crate::fault::Fault;
use crate::gin::Gin;
use crate::group::{Group, Participants};

impl Gin {
    /// Has one member of `group` do `work`, after everyone's earlier accesses and before their later
    /// ones, and gives everyone the result. `describe` is as for `GroupOps::enter`.
    #[inline(always)]
    pub(crate) fn by_leader(
        &self,
        group: impl Group,
        site: CallSite,
        describe: impl FnOnce(&mut GroupCall) -> &mut GroupCall,
        work: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let present = group.enter(site, describe)?;
        self.share_outcome_after_waits(
            group,
            present,
            site,
            if present.is_leader { work() } else { Ok(()) },
        )
    }

    /// `GroupOps::share_outcome`, for when some members may still be waiting for the network. The
    /// others help with the inbox meanwhile.
    #[inline(always)]
    fn share_outcome_after_waits<G: Group>(
        &self,
        group: G,
        present: Participants,
        site: CallSite,
        mine: Result<(), Fault>,
    ) -> Result<(), Fault> {
        if G::IS_BLOCK && present.is_complete {
            self.help_waiting_threads();
        }
        group.share_outcome(site, mine)
    }
}
