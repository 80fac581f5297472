//! Puts, gets and signals.

use super::issuer::Issuer;
use super::operation::Operation;
use super::signal::SignalUpdate;
use crate::abi::opcode;
use crate::arch::{self, Scope};
use crate::call::{Call, CallSite};
use crate::fault::Fault;
use crate::gin::Gin;
use crate::group::Group;
use crate::memory::{Remote, Window, same_length};
use crate::observe::{self, KernelEvent};
use bytemuck::Pod;

impl Gin {
    /// Starts to copy this rank's `from` to `to` at `peer`, which may be this rank.
    ///
    /// Puts are unordered among themselves. The peer learns of them from a later signal, and
    /// `from` may be changed after a [`flush`](Self::flush).
    #[inline(always)]
    #[track_caller]
    pub fn put<T: Pod>(
        self,
        group: impl Issuer,
        peer: usize,
        to: impl Into<Remote<T>>,
        from: Window<T>,
    ) -> Result<(), Fault> {
        let site = Call::Put.here();
        let to = to.into();
        let put = Operation::copy(opcode::PUT, peer, to, from);
        self.copy(group, site, [to.len(), from.len()], &put)
    }

    /// A [`put`](Self::put) and then a [`signal`](Self::signal), for the cost of one operation.
    #[inline(always)]
    #[track_caller]
    pub fn put_signal<T: Pod>(
        self,
        group: impl Issuer,
        peer: usize,
        to: impl Into<Remote<T>>,
        from: Window<T>,
        signal: impl Into<SignalUpdate>,
    ) -> Result<(), Fault> {
        let site = Call::Put.here();
        let to = to.into();
        let put = Operation::copy(opcode::PUT, peer, to, from).then(signal);
        self.copy(group, site, [to.len(), from.len()], &put)
    }

    /// Starts to write `value`, of at most 8 bytes, to element `index` of `to` at `peer`. The value
    /// travels with the operation, so there is no source to keep. An aligned value of 1, 2, 4 or 8
    /// bytes arrives in one piece.
    #[inline(always)]
    #[track_caller]
    pub fn put_value<T: Pod>(
        self,
        group: impl Issuer,
        peer: usize,
        to: impl Into<Remote<T>>,
        index: usize,
        value: T,
    ) -> Result<(), Fault> {
        let site = Call::PutValue.here();
        let to = to.into();
        let put = Operation::value(peer, to.narrow((index, 1)), value);
        group.issue(&self, site, to.check_part(site, index, 1), &put)
    }

    /// A [`put_value`](Self::put_value) and then a [`signal`](Self::signal), for the cost of one
    /// operation.
    #[inline(always)]
    #[track_caller]
    pub fn put_value_signal<T: Pod>(
        self,
        group: impl Issuer,
        peer: usize,
        to: impl Into<Remote<T>>,
        index: usize,
        value: T,
        signal: impl Into<SignalUpdate>,
    ) -> Result<(), Fault> {
        let site = Call::PutValue.here();
        let to = to.into();
        let put = Operation::value(peer, to.narrow((index, 1)), value).then(signal);
        group.issue(&self, site, to.check_part(site, index, 1), &put)
    }

    /// Starts to copy `from` at `peer` to this rank's `to`. The data is there after a
    /// [`flush`](Self::flush).
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Pod>(
        self,
        group: impl Issuer,
        peer: usize,
        to: Window<T>,
        from: impl Into<Remote<T>>,
    ) -> Result<(), Fault> {
        let site = Call::Get.here();
        let from = from.into();
        let get = Operation::copy(opcode::GET, peer, from, to);
        self.copy(group, site, [to.len(), from.len()], &get)
    }

    /// Issues a put or a get, whose destination and source have those numbers of elements.
    #[inline(always)]
    fn copy(
        &self,
        group: impl Issuer,
        site: CallSite,
        [to_len, from_len]: [usize; 2],
        operation: &Operation,
    ) -> Result<(), Fault> {
        if group.try_copy(self, site, to_len == from_len, operation) {
            return Ok(());
        }
        group.issue(self, site, same_length(site, to_len, from_len), operation)
    }

    /// Adds to a signal at `peer`. Unless the update is weak, whoever sees it also sees every earlier
    /// put to that peer on this context.
    #[inline(always)]
    #[track_caller]
    pub fn signal(
        self,
        group: impl Issuer,
        peer: usize,
        signal: impl Into<SignalUpdate>,
    ) -> Result<(), Fault> {
        group.issue(&self, Call::Signal.here(), Ok(()), &Operation::signal(peer, signal.into()))
    }

    /// Makes the group's earlier writes visible to the proxy and the NIC, and returns a handle whose
    /// operations skip that step. A batch of operations then costs one fence instead of one each.
    ///
    /// Data written after this call must go through an ordinary handle.
    #[inline(always)]
    #[track_caller]
    pub fn release(self, group: impl Group) -> Result<Self, Fault> {
        group.sync()?;
        // Partner: the proxy's acquiring load of any member's later descriptors.
        arch::fence_release(Scope::System);
        observe::note(|| KernelEvent::Fence);
        Ok(self.already_released())
    }

    /// A handle whose operations have no fence, for data that the host or an earlier launch wrote.
    /// What this launch wrote and has not [released](Self::release) may be sent stale.
    #[inline(always)]
    pub fn already_released(self) -> Self {
        Self { released: 1, ..self }
    }
}
