//! The helpers of the cases: a rank, test data and assertions.

use bytemuck::Pod;
use gin_rt::device::FaultKind;
use gin_rt::{Backend, Communicator, Error, ErrorKind, Memory, Result, Window};
use std::fmt::Debug;
use std::ops::Deref;

/// One rank of a case. It dereferences to its communicator.
pub struct Rank<'a> {
    /// Its communicator.
    pub comm: &'a Communicator,
    /// Where this run keeps its windows.
    pub memory: Memory,
}

impl Deref for Rank<'_> {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        self.comm
    }
}

impl Rank<'_> {
    pub(crate) fn is_simulated(&self) -> bool {
        self.placement().backend == Backend::Sim
    }

    /// The next rank in a ring of all ranks.
    pub(crate) fn next(&self) -> usize {
        (self.rank() + 1) % self.world_size()
    }

    /// The previous rank in that ring.
    pub(crate) fn previous(&self) -> usize {
        (self.rank() + self.world_size() - 1) % self.world_size()
    }

    /// Collective. A window of zeros.
    pub(crate) fn zeros<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        self.window_in(self.memory, len)
    }

    /// Collective. A window that holds `values`. Every rank's copy is filled when it returns.
    pub(crate) fn filled<T: Pod>(&self, values: &[T]) -> Result<Window<T>> {
        let window = self.zeros(values.len())?;
        window.write(0, values)?;
        self.host_barrier()?;
        Ok(window)
    }
}

/// Bytes that differ by seed and position, and are never zero.
pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mix = |index: usize| {
        ((index as u64 + 1) * 0x9e37_79b9).wrapping_mul(2 * seed as u64 + 0x85eb_ca6b_1234_5677)
            >> 40
    };
    (0..len).map(|index| (mix(index) % 255) as u8 + 1).collect()
}

/// Asserts that two slices are equal. It names the first difference, where `assert_eq!` would print both
/// whole.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(what: &str, got: &[T], expected: &[T]) {
    assert_eq!(got.len(), expected.len(), "the length of {what}");
    if let Some(index) = got.iter().zip(expected).position(|(got, expected)| got != expected) {
        panic!("element {index} of {what} is {:?} and should be {:?}", got[index], expected[index]);
    }
}

/// Asserts that a launch failed with this kind of fault, and that its message has these words.
#[track_caller]
pub fn assert_fault(outcome: Result<()>, kind: FaultKind, words: &str) -> Error {
    let error = outcome.expect_err("the launch should have failed");
    assert_eq!(error.kernel_fault().map(|fault| fault.fault.kind()), Some(kind), "{error}");
    assert!(error.to_string().contains(words), "`{words}` is not in: {error}");
    error
}

/// Asserts that a call failed with this kind of error, and that its message has these words.
#[track_caller]
pub fn assert_error<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
