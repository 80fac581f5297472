//! The direct path: peers whose memory a kernel reaches with its own loads and stores.

use crate::arch;
use crate::call::Call;
use crate::fault::Fault;
use crate::gin::Gin;
use crate::memory::{Buffer, Remote, Window, WindowRef};
use crate::team::Team;
use bytemuck::Pod;

impl Gin {
    /// Whether operations with `peer` are the kernel's own loads and stores, with no proxy between.
    #[inline(always)]
    pub fn is_direct(self, peer: usize) -> bool {
        peer < self.world_size() && self.reaches(peer)
    }

    /// All of `peer`'s copy of the window that `window` is part of, whatever its length.
    #[inline(always)]
    #[track_caller]
    pub fn remote<T: Pod>(self, peer: usize, window: Window<T>) -> Result<Remote<T>, Fault> {
        self.check_rank(Call::Slice.here(), peer)?;
        let window = Remote::from(window).window;
        Ok(Remote::new(window, 0, window.bytes(peer) as usize / size_of::<T>()))
    }

    /// `peer`'s copy of `elements`, to load from and store to, or nothing if only the proxy reaches it.
    ///
    /// A later signal to a direct peer, on any context, covers accesses through the view.
    #[inline(always)]
    #[track_caller]
    pub fn peer_view<T: Pod>(
        self,
        peer: usize,
        elements: impl Into<Remote<T>>,
    ) -> Result<Option<Buffer<T>>, Fault> {
        let site = Call::View.here();
        let elements = elements.into();
        let bytes = elements.len() * size_of::<T>();
        self.check_rank(site, peer)?;
        elements.window.check(site, peer, elements.offset, bytes as u64)?;
        match self.direct_address(peer, elements.window, elements.offset) {
            0 => Ok(None),
            // SAFETY: the range is inside the peer's copy, which stays mapped while a launch has the window.
            start => unsafe { Buffer::from_raw_parts(start as *mut u8, bytes) }.cast().map(Some),
        }
    }

    #[inline(always)]
    pub(super) fn all_direct(&self) -> bool {
        self.view.direct_peers == self.view.layout.senders
    }

    /// Whether `peer`, which must be in range, is direct.
    #[inline(always)]
    pub(super) fn reaches(&self, peer: usize) -> bool {
        self.view.direct_peers != 0 && (self.all_direct() || self.peer_signals(peer) != 0)
    }

    /// The address of `peer`'s table of direct signals, or zero. The rank must be in range.
    #[inline(always)]
    fn peer_signals(&self, peer: usize) -> u64 {
        // SAFETY: the table has every rank, and never changes.
        unsafe { arch::load_constant(self.view.peer_signals.add(peer)) }
    }

    /// The address of a direct peer's table of signals, and the offset of this rank's word of `signal`. Both
    /// indices must be in range.
    #[inline(always)]
    pub(super) fn signal_place(&self, peer: usize, signal: usize) -> [u64; 2] {
        [self.peer_signals(peer), 8 * self.view.layout.cell(signal, self.rank()) as u64]
    }

    /// The address of that word.
    #[inline(always)]
    pub(super) fn signal_address(&self, peer: usize, signal: usize) -> u64 {
        let [table, offset] = self.signal_place(peer, signal);
        table + offset
    }

    /// The address of a byte in `peer`'s copy, or zero if only the proxy reaches it. The rank must
    /// be in range.
    #[inline(always)]
    pub(super) fn direct_address(&self, peer: usize, window: WindowRef, offset: u64) -> u64 {
        let start = if self.view.direct_peers == 0 { 0 } else { window.address(peer) };
        if start == 0 { 0 } else { start + offset }
    }
}

impl Team {
    /// As [`Gin::peer_view`] of `member`, but the view is empty where that would fail or give nothing. It has
    /// no branch, so a kernel can look several members up at once, and its accesses do the checking.
    #[doc(hidden)]
    #[inline(always)]
    pub fn view_or_empty<T: Pod>(self, member: usize, elements: Window<T>) -> Buffer<T> {
        const { assert!(align_of::<T>() <= 16, "a peer's copy is only known to be aligned to 16") };
        let Remote { window, offset, .. } = Remote::from(elements);
        let is_member = member < self.size();
        let rank = self.at(if is_member { member } else { 0 });
        let start = window.address(rank);
        let end = offset + (elements.len() * size_of::<T>()) as u64;
        let is_mapped = is_member & (start != 0) & (end <= window.bytes(rank));
        let len = if is_mapped { elements.len() } else { 0 };
        // SAFETY: the range is empty, or inside the member's copy, which stays mapped while a launch has the
        // window. All copies are aligned to 16.
        unsafe { Buffer::from_raw_parts((start + offset) as *mut T, len) }
    }
}
