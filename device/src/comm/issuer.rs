//! How the threads that make one call divide its work.

use super::operation::Operation;
use crate::call::CallSite;
use crate::copy::{CopyGroup, SINGLE_THREAD_BYTES};
use crate::fault::Fault;
use crate::gin::{Gin, NO_COUNTER};
use crate::group::{EachLane, Group, GroupOps, no_arguments};

/// The primitive that each kind of issuer implements. Users cannot name this trait, so `Issuer` is
/// sealed.
pub trait IssueOps: Copy {
    /// Checks and issues `operation`. `checked` is the outcome of the caller's own checks, which
    /// need no peer.
    fn issue(
        self,
        gin: &Gin,
        site: CallSite,
        checked: Result<(), Fault>,
        operation: &Operation,
    ) -> Result<(), Fault>;
}

/// The threads that make a put, get or signal: a [`Group`] for one operation, or [`EachLane`] for
/// one in each lane.
pub trait Issuer: IssueOps {}

impl<I: IssueOps> Issuer for I {}

impl<G: Group> IssueOps for G {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn issue(
        self,
        gin: &Gin,
        site: CallSite,
        checked: Result<(), Fault>,
        operation: &Operation,
    ) -> Result<(), Fault> {
        checked?;
        gin.check(site, operation)?;
        let is_word = G::IS_ONE && gin.all_direct() && operation.puts_an_aligned_word();
        let remote_address = if is_word {
            // SAFETY: checked above.
            unsafe { operation.put_word() }
        } else {
            gin.locate(operation)
        };
        let mut present =
            self.enter(site, |call| gin.list_options(operation.list_arguments(call)))?;
        if !is_word && operation.is_copy() && remote_address != 0 {
            let shared = present.is_complete && operation.len > SINGLE_THREAD_BYTES;
            if shared || present.is_leader {
                let everyone = CopyGroup { member: self.member() as u32, size: self.size() as u32 };
                // SAFETY: checked above.
                unsafe {
                    operation
                        .copy_by(if shared { everyone } else { CopyGroup::ALONE }, remote_address)
                };
            }
            if shared && (operation.update.is_some() || gin.counter != NO_COUNTER) {
                present = self.synchronize(site)?; // The leader is about to cover everyone's part.
            }
        }
        self.share_outcome(
            site,
            if present.is_leader { gin.send(site, operation, remote_address) } else { Ok(()) },
        )
    }
}

impl IssueOps for EachLane {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn issue(
        self,
        gin: &Gin,
        site: CallSite,
        checked: Result<(), Fault>,
        operation: &Operation,
    ) -> Result<(), Fault> {
        let warp = self.warp;
        let active = self.active;
        let present = warp.enter(site, no_arguments)?;
        warp.share_outcome(
            site,
            if active { checked.and_then(|()| gin.check(site, operation)) } else { Ok(()) },
        )?;
        let remote_address = if active { gin.locate(operation) } else { 0 };
        if operation.is_copy() && gin.view.direct_peers != 0 {
            let shared = present.is_complete && operation.len > SINGLE_THREAD_BYTES;
            let mut waiting = warp.vote(remote_address != 0 && shared);
            if remote_address != 0 && !shared {
                // SAFETY: checked above.
                unsafe { operation.copy_by(CopyGroup::ALONE, remote_address) };
            }
            let [to, from] = operation.ends(remote_address);
            let everyone = CopyGroup { member: warp.member() as u32, size: warp.size() as u32 };
            while waiting != 0 {
                let [to, from, len] = warp
                    .value_of_lane([to, from, operation.len], waiting.trailing_zeros() as usize);
                // SAFETY: that lane has checked its ranges.
                unsafe { everyone.copy(to, from, len as usize) };
                waiting &= waiting - 1;
            }
            warp.synchronize(site)?; // Each lane is about to cover the others' parts of its copy.
        }
        warp.share_outcome(
            site,
            if active { gin.send(site, operation, remote_address) } else { Ok(()) },
        )
    }
}
