//! How the threads that make one call divide its work.

use super::operation::Operation;
use crate::crew::{Crew, SOLO_BYTES};
use crate::fault::{Fault, Site};
use crate::gin::{Gin, NO_COUNTER};
use crate::group::{EachLane, Group, Members, no_arguments};

/// What each kind of issuer provides to the crate. Users cannot name it, so `Issuer` is sealed.
pub trait Issues: Copy {
    /// `checked` is the outcome of the checks that need no peer.
    fn issue(
        self,
        gin: &Gin,
        site: Site,
        checked: Result<(), Fault>,
        operation: &Operation,
    ) -> Result<(), Fault>;
}

/// Who makes a put, get or signal: a [`Group`] for one operation, or [`EachLane`] for one a lane.
pub trait Issuer: Issues {}

impl<I: Issues> Issuer for I {}

impl<G: Group> Issues for G {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn issue(
        self,
        gin: &Gin,
        site: Site,
        checked: Result<(), Fault>,
        operation: &Operation,
    ) -> Result<(), Fault> {
        checked?;
        gin.check(site, operation)?;
        let is_word = G::IS_ONE && gin.all_direct() && operation.puts_an_aligned_word();
        // SAFETY: checked above.
        let there = if is_word { unsafe { operation.put_word() } } else { gin.locate(operation) };
        let mut roster =
            self.enter(site, |call| gin.list_options(operation.list_arguments(call)))?;
        if !is_word && operation.is_copy() && there != 0 {
            let shared = roster.complete && operation.len > SOLO_BYTES;
            if shared || roster.leads {
                let whole = Crew { member: self.member() as u32, size: self.size() as u32 };
                // SAFETY: checked above.
                unsafe { operation.copy_by(if shared { whole } else { Crew::ALONE }, there) };
            }
            if shared && (operation.update.is_some() || gin.counter != NO_COUNTER) {
                roster = self.meet(site)?; // The leader is about to vouch for everyone's part.
            }
        }
        self.agree(site, if roster.leads { gin.send(site, operation, there) } else { Ok(()) })
    }
}

impl Issues for EachLane {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn issue(
        self,
        gin: &Gin,
        site: Site,
        checked: Result<(), Fault>,
        operation: &Operation,
    ) -> Result<(), Fault> {
        let warp = self.warp;
        let active = self.active;
        let roster = warp.enter(site, no_arguments)?;
        warp.agree(
            site,
            if active { checked.and_then(|()| gin.check(site, operation)) } else { Ok(()) },
        )?;
        let there = if active { gin.locate(operation) } else { 0 };
        if operation.is_copy() && gin.view.direct_peers != 0 {
            let shared = roster.complete && operation.len > SOLO_BYTES;
            let mut waiting = warp.vote(there != 0 && shared);
            if there != 0 && !shared {
                // SAFETY: checked above.
                unsafe { operation.copy_by(Crew::ALONE, there) };
            }
            let [to, from] = operation.ends(there);
            let whole = Crew { member: warp.member() as u32, size: warp.size() as u32 };
            while waiting != 0 {
                let [to, from, len] = warp
                    .value_of_lane([to, from, operation.len], waiting.trailing_zeros() as usize);
                // SAFETY: that lane has checked its ranges.
                unsafe { whole.copy(to, from, len as usize) };
                waiting &= waiting - 1;
            }
            warp.meet(site)?; // Each lane is about to vouch for the others' parts of its copy.
        }
        warp.agree(site, if active { gin.send(site, operation, there) } else { Ok(()) })
    }
}
