//! Transfers of many rows in one call.

use super::operation::Operation;
use crate::abi::opcode;
use crate::arch::{self, Scope, WARP};
use crate::crew::{Crew, SOLO_BYTES};
use crate::fault::{Call, Fault, Site};
use crate::gin::{Gin, NO_COUNTER};
use crate::group::{Group, Stride};
use crate::memory::{Remote, Window};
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
    fn starts(self, row: usize) -> Result<(usize, usize), Fault> {
        Ok((row.saturating_mul(self.to_stride), row.saturating_mul(self.from_stride)))
    }
}

/// One call's rows. `starts` gives a row's first element in the destination and in the source.
struct Rows<T, F> {
    opcode: u8,
    peer: usize,
    remote: Remote<T>,
    local: Window<T>,
    count: usize,
    row_len: usize,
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
        self.put_indexed(group, peer, to, from, shape.rows, shape.row_len, |row| shape.starts(row))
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
        self.get_indexed(group, peer, to, from, shape.rows, shape.row_len, |row| shape.starts(row))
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
        let (opcode, remote) = (opcode::PUT, to.into());
        Rows { opcode, peer, remote, local: from, count: rows, row_len, starts }.transfer(
            self,
            group,
            Call::Put.here(),
        )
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
        let (opcode, remote) = (opcode::GET, from.into());
        Rows { opcode, peer, remote, local: to, count: rows, row_len, starts }.transfer(
            self,
            group,
            Call::Get.here(),
        )
    }
}

impl<T: Pod, F: Fn(usize) -> Result<(usize, usize), Fault>> Rows<T, F> {
    /// Checks each of `rows` as it comes to it, since `starts` may read memory that is changing.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn each(
        &self,
        gin: &Gin,
        site: Site,
        rows: Stride,
        action: impl Fn(&Operation) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        for row in rows {
            let (to, from) = (self.starts)(row)?;
            let (there, here) = if self.opcode == opcode::GET { (from, to) } else { (to, from) };
            self.remote.check_part(site, there, self.row_len)?;
            let local = self.local.view(self.local.part(site, here, self.row_len)?);
            let operation = Operation::copy(
                self.opcode,
                self.peer,
                self.remote.narrow((there, self.row_len)),
                local,
            );
            gin.check(site, &operation)?;
            action(&operation)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn transfer(&self, gin: Gin, group: impl Group, site: Site) -> Result<(), Fault> {
        gin.check_rank(site, self.peer)?;
        let roster = group.meet(site)?;
        let mine = roster.share(group, self.count);
        group.agree(site, self.each(&gin, site, mine.clone(), |_| Ok(())))?;

        let start = gin.direct_address(self.peer, self.remote.whole, 0);
        if start == 0 {
            if gin.released == 0 && mine.clone().next().is_some() {
                // Partner: the proxy's acquiring load of this member's descriptors.
                arch::fence_release(Scope::System);
            }
            let released = gin.already_released();
            return group.agree(
                site,
                self.each(
                    &gin,
                    site,
                    mine,
                    #[inline(always)]
                    |row| released.send(site, row, 0),
                ),
            );
        }

        // Long rows go to whole warps, and short ones to single threads.
        let (member, size) = (group.member() as u32, group.size() as u32);
        let long = self.row_len.saturating_mul(size_of::<T>()) as u64 > SOLO_BYTES;
        let (crew, rows) = if roster.complete && long && size >= WARP {
            let (warp, warps) = ((member / WARP) as usize, (size / WARP) as usize);
            let rows = Stride::new(warp, warps, if warp < warps { self.count } else { 0 });
            (Crew { member: member % WARP, size: WARP }, rows)
        } else {
            (Crew::ALONE, mine)
        };
        let copy = |row: &Operation| {
            if crew.member == 0 {
                gin.note_issue(site, row);
            }
            // SAFETY: `each` has checked the row.
            unsafe { row.copy_by(crew, start + row.remote_offset) };
            Ok(())
        };
        group.agree(site, self.each(&gin, site, rows, copy))?;
        if gin.counter == NO_COUNTER {
            return Ok(());
        }
        if roster.leads {
            gin.count_now(self.count as u64);
        }
        group.agree(site, Ok(()))
    }
}
