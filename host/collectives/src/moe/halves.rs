//! Which halves of a call a launch does, and what the second needs to know of the first.

use gin_moe_kernels::plan::work::{FIRST_STAGE, RECEIVES, SENDS};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// The halves of a call that are being queued.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Halves {
    First,
    Second,
    Both,
}

/// What the launch of a second half needs to know of the first.
#[derive(Default)]
pub(super) struct FirstHalf {
    /// A dispatch's form of input, or the place of a combine's outputs.
    form: AtomicU32,
    count: AtomicUsize,
}

impl Halves {
    /// The bits of `gin_moe_kernels::plan::work` that any launch of these halves may have.
    pub fn work(self) -> u32 {
        match self {
            Self::First => FIRST_STAGE | SENDS,
            Self::Second => RECEIVES,
            Self::Both => FIRST_STAGE | SENDS | RECEIVES,
        }
    }
}

impl FirstHalf {
    /// Keeps the `form` of a first half, and gives it back for the second.
    pub fn form(&self, halves: Halves, form: u32, count: usize) -> u32 {
        match halves {
            Halves::First => {
                self.form.store(form, Relaxed);
                self.count.store(count, Relaxed);
                form
            }
            Halves::Second => self.form.load(Relaxed),
            Halves::Both => form,
        }
    }

    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }
}
