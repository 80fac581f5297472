//! How the threads that make one call divide its work.

use super::operation::Operation;
use crate::abi::opcode;
use crate::arch;
use crate::call::CallSite;
use crate::copy::{CopyGroup, InlineCopy, SINGLE_THREAD_BYTES};
use crate::fault::Fault;
use crate::gin::{Gin, NO_COUNTER};
use crate::group::{EachLane, Group, GroupOps, no_arguments};

/// The primitive that each kind of issuer implements. Users cannot name this trait, so `Issuer` is
/// sealed.
pub trait IssueOps: Copy {
    /// Does all of a usual direct put or get and returns true, or does none of it and returns false. All
    /// members get the same answer. `is_valid` says whether the caller's own checks pass.
    ///
    /// A short transfer's time on a GPU goes to taken branches and to loads that wait for each other, and the
    /// assembler lays rare cases out in the middle of the usual one. So this is straight-line code, and leaves
    /// all that is rare to `issue`: faults, the proxy, counters, missing members, and ranges that only some
    /// copies of a window have.
    #[inline(always)]
    fn try_copy(self, _: &Gin, _: CallSite, _is_valid: bool, _: &Operation) -> bool {
        false
    }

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
    #[inline(always)]
    fn try_copy(self, gin: &Gin, site: CallSite, is_valid: bool, operation: &Operation) -> bool {
        let peer = operation.peer;
        if !(is_valid & gin.is_usual(operation)) {
            return false;
        }
        // After a wait both tables miss the cache. Nothing branches on what they hold, so those misses
        // overlap with that of the source. `opaque` keeps the loads here, and the sums where they are.
        let early = |[start, offset]: [u64; 2]| [arch::opaque(start), offset];
        let remote = early([operation.remote.address(peer), operation.remote_offset]);
        let word = operation.update.map(|update| match update.in_window {
            true => early([update.window.address(peer), update.at]),
            false => early(gin.signal_place(peer, update.at as usize)),
        });

        G::describe_call(site, |call| gin.list_options(operation.list_arguments(call)));
        let is_complete = self.synchronize_all();
        let local = [0, operation.local_address];
        let [to, from] =
            if operation.opcode == opcode::GET { [local, remote] } else { [remote, local] };
        let everyone = CopyGroup { member: self.member() as u32, size: self.size() as u32 };
        // SAFETY: the range is inside both copies, which are mapped, and windows are aligned to 16 bytes.
        let copy = unsafe { InlineCopy::begin(everyone, G::IS_ONE, to, from, operation.len) };
        if !is_complete {
            return false;
        }
        copy.finish();
        if word.is_some() {
            self.barrier(); // The leader is about to cover everyone's part.
        }
        if self.member() == 0 {
            gin.note_issue(site, operation);
            if let Some((update, [start, offset])) = operation.update.zip(word) {
                // The factor is always 1. Where all lanes may add the same amount, ptxas would spend a dozen
                // instructions on combining them.
                let factor = if G::IS_ONE { arch::lane_bit().min(1) } else { 1 };
                let update = update.by(update.amount * u64::from(factor));
                // SAFETY: the signal or the element is in range, and its address is direct.
                unsafe { update.add_directly(arch::opaque(start) + offset, true) };
            }
        }
        self.barrier();
        true
    }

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
        let remote_address = gin.locate(operation);
        let mut present =
            self.enter(site, |call| gin.list_options(operation.list_arguments(call)))?;
        if operation.is_copy() && remote_address != 0 {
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

impl Gin {
    /// Whether a copy surely passes `check`, and needs only loads and stores. It reads no table, and has no
    /// branch.
    #[inline(always)]
    fn is_usual(&self, operation: &Operation) -> bool {
        let &Operation { peer, remote, remote_offset, len, .. } = operation;
        let is_update_usual = match operation.update {
            Some(update) if update.in_window => {
                update.window.surely_maps(peer, update.at + 8) & (update.window.proxy_adds == 0)
            }
            Some(update) => update.signal().index() < self.end_of(update.signal()),
            None => true,
        };
        (self.counter == NO_COUNTER)
            & remote.surely_maps(peer, remote_offset + len)
            & is_update_usual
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
