//! [`Signal`] and [`SignalUpdate`], which name a signal and an addition to it.

use crate::abi::MAX_ATTACHED_AMOUNT;
use crate::call::Call;
use crate::fault::Fault;
use crate::memory::{Remote, Window, WindowRef};
use core::ops::Range;

/// One of the communicator's signals, of which every rank has its own copy.
///
/// A signal counts what each sender has added to it, starting at zero and wrapping at 2^64. It keeps
/// its value from one launch to the next.
///
/// The signals that the host has reserved lie apart from those that [`new`](Self::new) names, and a
/// kernel gets them only as an argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Signal {
    index: usize,
    /// The end of its reservation, or zero if it is not reserved.
    pub(super) reserved_end: usize,
}

impl Signal {
    /// Signal number `index`, which is checked where it is used.
    #[inline(always)]
    pub const fn new(index: usize) -> Self {
        Self { index, reserved_end: 0 }
    }

    /// The first of the reserved signals `indices`.
    ///
    /// # Safety
    /// They lie within the signal table of the communicator that it is used with.
    #[doc(hidden)]
    pub const unsafe fn reserved(indices: Range<usize>) -> Self {
        Self { index: indices.start, reserved_end: indices.end }
    }

    /// The signal `offset` places after this one, such as one for each block. Using one beyond the
    /// end of a reservation is a fault.
    #[inline(always)]
    pub const fn at(self, offset: usize) -> Self {
        Self { index: self.index.saturating_add(offset), ..self }
    }

    /// This signal's number.
    #[inline(always)]
    pub const fn index(self) -> usize {
        self.index
    }

    /// An update that adds `amount`. A plain signal stands for an update that adds one.
    #[inline(always)]
    pub const fn by(self, amount: u64) -> SignalUpdate {
        SignalUpdate {
            window: WindowRef::NONE,
            in_window: false,
            at: self.index as u64,
            reserved_end: self.reserved_end,
            amount,
            weak: false,
        }
    }

    /// An update that adds one and is [weak](SignalUpdate::weak).
    #[inline(always)]
    pub const fn weak(self) -> SignalUpdate {
        self.by(1).weak()
    }
}

/// What to add to which of a peer's signals. It comes from [`Signal::by`] or [`Window::signal`].
///
/// It is *strong* unless made weak: whoever sees it also sees every earlier put to that peer on that
/// context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalUpdate {
    pub(super) window: WindowRef,
    pub(super) in_window: bool,
    /// A signal's number, or an offset in the window.
    pub(super) at: u64,
    /// As in [`Signal`].
    reserved_end: usize,
    pub(super) amount: u64,
    pub(super) weak: bool,
}

impl SignalUpdate {
    /// The same update, but it adds `amount`.
    #[inline(always)]
    pub const fn by(self, amount: u64) -> Self {
        Self { amount, ..self }
    }

    /// The same update, but whoever sees it is only sure to see the put that carried it.
    #[inline(always)]
    pub const fn weak(self) -> Self {
        Self { weak: true, ..self }
    }

    /// The signal of an update that is not in a window.
    #[inline(always)]
    pub(super) fn signal(self) -> Signal {
        Signal { index: self.at as usize, reserved_end: self.reserved_end }
    }

    /// Whether the update can travel in a put's descriptor.
    #[inline(always)]
    pub(super) fn fits_a_put(self) -> bool {
        !self.in_window && self.amount <= MAX_ATTACHED_AMOUNT
    }
}

impl From<Signal> for SignalUpdate {
    #[inline(always)]
    fn from(signal: Signal) -> Self {
        signal.by(1)
    }
}

impl Remote<u64> {
    /// As [`Window::signal`].
    #[inline(always)]
    #[track_caller]
    pub fn signal(self, index: usize) -> Result<SignalUpdate, Fault> {
        self.check_part(Call::Signal.here(), index, 1)?;
        let at = self.narrow((index, 1)).offset;
        Ok(SignalUpdate { window: self.window, in_window: true, at, ..Signal::new(0).by(1) })
    }
}

impl Window<u64> {
    /// An update that adds one to element `index` of a peer's copy, which the peer waits for with
    /// [`Gin::wait_word`](crate::Gin::wait_word).
    ///
    /// Any number of senders and contexts may update an element. Its owner reads it with an acquiring
    /// atomic load, and may store to it while no update is on its way. Over verbs the target's proxy
    /// makes the addition, which takes longer than a [`Signal`] does.
    #[inline(always)]
    #[track_caller]
    pub fn signal(self, index: usize) -> Result<SignalUpdate, Fault> {
        Remote::from(self).signal(index)
    }
}
