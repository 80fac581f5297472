//! The caller's top-k ids, which have 32 or 64 bits.

use crate::indices::every;
use crate::plan::code;
use gin_device::collective::rarely_reached;
use gin_device::prelude::*;

/// The id of a choice that names no expert.
pub const NO_EXPERT: i32 = -1;

/// Some ids, each of which is one word or two.
#[derive(Clone, Copy)]
pub(crate) struct Ids {
    words: Buffer<i32>,
    /// One if they have 64 bits, and otherwise zero.
    shift: u32,
}

impl Ids {
    #[inline(always)]
    pub fn new(words: Buffer<i32>, is_wide: bool) -> Self {
        Self { words, shift: is_wide.into() }
    }

    /// The `topk` ids from number `first` on.
    #[inline(always)]
    #[track_caller]
    pub fn of_token(self, first: usize, topk: usize) -> Result<Self, Fatal> {
        let words = self.words.slice(self.word(first)..self.word(first + topk))?;
        Ok(Self { words, ..self })
    }

    #[inline(always)]
    #[track_caller]
    pub fn load(self, index: usize) -> Result<i64, Fatal> {
        let word = self.word(index);
        let low = self.words.load(word)?;
        let high = if self.shift == 0 { low >> 31 } else { self.words.load(word + 1)? };
        Ok(i64::from(high) << 32 | i64::from(low as u32))
    }

    /// The number of the first id before `choice` that is `id`.
    #[inline(always)]
    pub fn find_before(self, choice: usize, id: i64) -> Result<Option<usize>, Fatal> {
        // Repeats are rare. So this first looks at several low words at once, with no branch between them.
        let earlier_words = self.words.slice(..self.word(choice))?;
        let mut may_repeat = false;
        for first in every(0, 8, choice) {
            for earlier in first..first + 8 {
                let word = self.word(earlier);
                may_repeat |= word < earlier_words.len() && earlier_words.load(word)? == id as i32;
            }
        }
        if !may_repeat {
            return Ok(None);
        }
        rarely_reached();
        for earlier in every(0, 1, choice) {
            if self.words.load(self.word(earlier))? == id as i32 && self.load(earlier)? == id {
                return Ok(Some(earlier));
            }
        }
        Ok(None)
    }

    /// The host keeps the number of ids below 2^31.
    #[inline(always)]
    fn word(self, index: usize) -> usize {
        ((index as u32) << self.shift) as usize
    }
}

#[inline(always)]
pub(crate) fn report_bad_id(gin: Gin, id: i64, experts: usize) {
    let text = "a top-k id is {}, but there are {} experts, and only -1 stands for none";
    gin.report(code::BAD_EXPERT, text, [id as usize, experts]);
}
