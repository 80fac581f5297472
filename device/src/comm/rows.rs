//! Transfers of many rows in one call.

use super::operation::Operation;
use crate::abi::opcode;
use crate::arch::{self, Scope, WARP};
use crate::call::{Argument, Call, CallSite, GroupCall};
use crate::copy::{CopyGroup, SINGLE_THREAD_BYTES};
use crate::fault::{Fault, FaultKind};
use crate::gin::{Gin, NO_COUNTER};
use crate::group::{Group, Stride};
use crate::memory::{Remote, Window, fits};
use crate::observe::WindowOffset;
use bytemuck::Pod;

/// Evenly spaced rows, such as a face of a grid. All is in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    rows: usize,
    row_len: usize,
    to_stride: usize,
    from_stride: usize,
}

impl Strided {
    /// `rows` rows of `row_len` elements, with no gaps on either side.
    #[inline(always)]
    pub const fn new(rows: usize, row_len: usize) -> Self {
        Self { rows, row_len, to_stride: row_len, from_stride: row_len }
    }

    /// The same rows, but in the destination they start `stride` apart.
    #[inline(always)]
    pub const fn destination_stride(self, stride: usize) -> Self {
        Self { to_stride: stride, ..self }
    }

    /// The same rows, but in the source they start `stride` apart.
    #[inline(always)]
    pub const fn source_stride(self, stride: usize) -> Self {
        Self { from_stride: stride, ..self }
    }

    #[inline(always)]
    fn rows<T>(
        self,
        opcode: u8,
        peer: usize,
        remote: Remote<T>,
        local: Window<T>,
    ) -> Rows<T, impl Fn(usize) -> Result<(usize, usize), Fault>> {
        let Self { rows: count, row_len, to_stride, from_stride } = self;
        let starts =
            move |row: usize| Ok((row.saturating_mul(to_stride), row.saturating_mul(from_stride)));
        Rows { opcode, peer, remote, local, count, row_len, shape: Some(self), starts }
    }
}

/// The rows of one strided or indexed transfer. `starts` gives a row's first element in the
/// destination and in the source.
struct Rows<T, F> {
    opcode: u8,
    peer: usize,
    remote: Remote<T>,
    local: Window<T>,
    count: usize,
    row_len: usize,
    /// The strides that `starts` was made from, if it was.
    shape: Option<Strided>,
    starts: F,
}

impl Gin {
    /// A [`put`](Self::put) of each row of `shape`, which the group's members divide. If any row is
    /// out of bounds, none is sent.
    #[inline(always)]
    #[track_caller]
    pub fn put_strided<T: Pod>(
        self,
        group: impl Group,
        peer: usize,
        to: impl Into<Remote<T>>,
        from: Window<T>,
        shape: Strided,
    ) -> Result<(), Fault> {
        shape.rows(opcode::PUT, peer, to.into(), from).transfer(self, group, Call::Put.here())
    }

    /// A [`get`](Self::get) of each row of `shape`, as in [`put_strided`](Self::put_strided).
    #[inline(always)]
    #[track_caller]
    pub fn get_strided<T: Pod>(
        self,
        group: impl Group,
        peer: usize,
        to: Window<T>,
        from: impl Into<Remote<T>>,
        shape: Strided,
    ) -> Result<(), Fault> {
        shape.rows(opcode::GET, peer, from.into(), to).transfer(self, group, Call::Get.here())
    }

    /// A [`put`](Self::put) of each of `rows` rows of `row_len` elements, which the group's members
    /// divide. If any row is out of bounds, none is sent.
    ///
    /// `starts` gives a row's first element in `to` and in `from`. Any member may call it, and more
    /// than once for a row.
    #[inline(always)]
    #[track_caller]
    #[allow(clippy::too_many_arguments)]
    pub fn put_indexed<T: Pod>(
        self,
        group: impl Group,
        peer: usize,
        to: impl Into<Remote<T>>,
        from: Window<T>,
        rows: usize,
        row_len: usize,
        starts: impl Fn(usize) -> Result<(usize, usize), Fault>,
    ) -> Result<(), Fault> {
        let opcode = opcode::PUT;
        let remote = to.into();
        Rows { opcode, peer, remote, local: from, count: rows, row_len, shape: None, starts }
            .transfer(self, group, Call::Put.here())
    }

    /// A [`get`](Self::get) of each row, as in [`put_indexed`](Self::put_indexed).
    #[inline(always)]
    #[track_caller]
    #[allow(clippy::too_many_arguments)]
    pub fn get_indexed<T: Pod>(
        self,
        group: impl Group,
        peer: usize,
        to: Window<T>,
        from: impl Into<Remote<T>>,
        rows: usize,
        row_len: usize,
        starts: impl Fn(usize) -> Result<(usize, usize), Fault>,
    ) -> Result<(), Fault> {
        let opcode = opcode::GET;
        let remote = from.into();
        Rows { opcode, peer, remote, local: to, count: rows, row_len, shape: None, starts }
            .transfer(self, group, Call::Get.here())
    }
}

impl<T: Pod, F: Fn(usize) -> Result<(usize, usize), Fault>> Rows<T, F> {
    /// Runs `action` on each of `rows`. It checks every row anew, since `starts` may read memory
    /// that is changing.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn each(
        &self,
        site: CallSite,
        rows: Stride,
        action: impl Fn(&Operation) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        for row in rows {
            action(&self.checked_row(site, row)?)?;
        }
        Ok(())
    }

    /// The operation for one row, or a fault that names the row, the peer and the side that it
    /// does not fit. The peer has been checked.
    #[inline(always)]
    fn checked_row(&self, site: CallSite, row: usize) -> Result<Operation, Fault> {
        let (to, from) = (self.starts)(row)?;
        let is_get = self.opcode == opcode::GET;
        let (remote_address, here) = if is_get { (from, to) } else { (to, from) };
        let remote_side = if is_get { Call::GetRowFrom } else { Call::PutRowTo };
        let local_side = if is_get { Call::GetRowTo } else { Call::PutRowFrom };
        let outside = |side: Call, start: usize, len: usize| {
            let details = [row as u64, start as u64, len as u64];
            site.as_call(side).fault(FaultKind::OutOfBounds, details).with_peer(self.peer)
        };
        if !fits(remote_address, self.row_len, self.remote.len()) {
            return Err(outside(remote_side, remote_address, self.remote.len()));
        }
        if !fits(here, self.row_len, self.local.len()) {
            return Err(outside(local_side, here, self.local.len()));
        }
        let local = self.local.view(self.local.part(site, here, self.row_len)?);
        let remote = self.remote.narrow((remote_address, self.row_len));
        let operation = Operation::copy(self.opcode, self.peer, remote, local);
        if !remote.window.holds(self.peer, operation.remote_offset + operation.len) {
            // The peer's copy of the window is shorter than this rank's.
            let bytes = remote.window.bytes(self.peer).saturating_sub(self.remote.offset);
            return Err(outside(
                remote_side,
                remote_address,
                bytes as usize / size_of::<T>().max(1),
            ));
        }
        Ok(operation)
    }

    fn list_arguments<'a>(&self, call: &'a mut GroupCall) -> &'a mut GroupCall {
        let remote = WindowOffset { window: self.remote.window.id, offset: self.remote.offset };
        let local = WindowOffset { window: self.local.id(), offset: self.local.byte_offset() };
        let (to, from) = if self.opcode == opcode::GET { (local, remote) } else { (remote, local) };
        call.with(Argument::Peer, self.peer as u64)
            .to(to)
            .from(from)
            .with(Argument::Rows, self.count as u64)
            .with(Argument::RowLen, self.row_len as u64);
        if let Some(shape) = self.shape {
            call.with(Argument::ToStride, shape.to_stride as u64)
                .with(Argument::FromStride, shape.from_stride as u64);
        }
        call
    }

    /// Checks all rows, and then sends them.
    #[inline(always)]
    fn transfer(&self, gin: Gin, group: impl Group, site: CallSite) -> Result<(), Fault> {
        gin.check_rank(site, self.peer)?;
        let present = group.enter(site, |call| gin.list_options(self.list_arguments(call)))?;
        let mine = present.share(group, self.count);
        group.share_outcome(site, self.each(site, mine.clone(), |_| Ok(())))?;

        let start = gin.direct_address(self.peer, self.remote.window, 0);
        if start == 0 {
            if gin.released == 0 && mine.clone().next().is_some() {
                // Partner: the proxy's acquiring load of this member's descriptors.
                arch::fence_release(Scope::System);
            }
            let released = gin.already_released();
            return group.share_outcome(
                site,
                self.each(
                    site,
                    mine,
                    #[inline(always)]
                    |row| released.send(site, row, 0),
                ),
            );
        }

        // Long rows go to whole warps, and short ones to single threads.
        let member = group.member() as u32;
        let size = group.size() as u32;
        let long = self.row_len.saturating_mul(size_of::<T>()) as u64 > SINGLE_THREAD_BYTES;
        let (copy_group, rows) = if present.is_complete && long && size >= WARP {
            let warp = (member / WARP) as usize;
            let warps = (size / WARP) as usize;
            let rows = Stride::new(warp, warps, if warp < warps { self.count } else { 0 });
            (CopyGroup { member: member % WARP, size: WARP }, rows)
        } else {
            (CopyGroup::ALONE, mine)
        };
        let copy = |row: &Operation| {
            if copy_group.member == 0 {
                gin.note_issue(site, row);
            }
            // SAFETY: `each` has checked the row.
            unsafe { row.copy_by(copy_group, start + row.remote_offset) };
            Ok(())
        };
        group.share_outcome(site, self.each(site, rows, copy))?;
        if gin.counter == NO_COUNTER {
            return Ok(());
        }
        if present.is_leader {
            gin.count_now(self.count as u64);
        }
        group.share_outcome(site, Ok(()))
    }
}
