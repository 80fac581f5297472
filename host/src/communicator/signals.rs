//! Signals that are set aside for one user, such as a collective.

use crate::launch::stream::Stream;
use crate::launch::{Arg, Binder, Grid};
use crate::memory::{Buffer, Storage};
use crate::network::Step;
use crate::runtime::Runtime;
use gin_base::error::{Result, fail};
use gin_device::Signal;
use gin_host_kernel::renew_signals;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// Consecutive signals from [`Communicator::reserve_signals`](crate::Communicator::reserve_signals).
/// A kernel takes the first as a `Signal`, and reaches the others with `Signal::at`. `Signal::new`
/// cannot name them.
///
/// They are free again once every rank has dropped them, and no launch or graph has them.
pub struct Signals {
    indices: Range<usize>,
    /// An empty buffer that launches keep alive like any argument. The signals are in use while it lives.
    token: Buffer<u8>,
    communicator: u64,
}

impl Signals {
    /// Their numbers, as hang reports give them.
    pub fn indices(&self) -> Range<usize> {
        self.indices.clone()
    }
}

impl Arg<Signal> for &Signals {
    fn bind(self, binder: &mut Binder) -> Result<Signal> {
        if self.communicator != binder.communicator {
            fail!(InvalidInput, "the signals belong to another communicator");
        }
        binder.kept.push(self.token.storage.clone());
        // SAFETY: `reserve` took them from this communicator's table.
        Ok(unsafe { Signal::reserved(self.indices()) })
    }
}

impl std::fmt::Debug for Signals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Signals({:?})", self.indices)
    }
}

/// The ranges of signals that this rank has reserved, each with the token that shows it is still in use.
#[derive(Default)]
pub(crate) struct Reservations(Vec<(Range<usize>, Weak<Storage>)>);

impl Reservations {
    /// Collective: finds `count` signals that are free on every rank, and resets them by a launch on `stream`.
    #[track_caller]
    pub fn reserve(&mut self, runtime: &Runtime, stream: &Stream, count: usize) -> Result<Signals> {
        let control = runtime.network.control();
        let layout = runtime.shared.wiring.layout;
        self.0.retain(|(_, token)| token.strong_count() != 0);
        let held: Vec<_> = self.0.iter().map(|(indices, _)| indices.clone()).collect();
        let renew = |signals: &Signals| {
            stream.start::<renew_signals>(Grid::new(1, 1), (signals, signals.indices.len()))?.wait()
        };
        // An update from the signals' last user may still be in flight. The kernel first waits for this
        // rank's operations to complete, so launch it once with no signals to reset.
        let quiet = Buffer::from_values(&runtime.device, &[]).and_then(|token| {
            let none = Signals { indices: 0..0, token, communicator: runtime.serial };
            renew(&none).map(|()| none)
        });
        let (mut signals, requests) = control.share(Step::Signals, quiet, |_| (count, held))?;
        let (counts, held): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
        // Teams that need different numbers all get the greatest.
        let count = counts.into_iter().max().unwrap_or(0);
        let mut taken = held.concat();
        taken.push(0..layout.numbered());
        let Some(indices) = highest_gap(taken, layout.signals as usize, count) else {
            fail!(
                InvalidInput,
                "{count} consecutive signals were asked for, but so many of the {} that can be reserved are not free; raise GIN_SIGNALS",
                layout.numbered()
            );
        };
        signals.indices = indices;
        control.confirm(Step::Signals, renew(&signals))?;
        self.0.push((signals.indices(), Arc::downgrade(&signals.token.storage)));
        Ok(signals)
    }
}

/// The highest range of `count` indices below `end` that overlaps none of `held`.
fn highest_gap(mut held: Vec<Range<usize>>, mut end: usize, count: usize) -> Option<Range<usize>> {
    held.sort_unstable_by_key(|indices| Reverse(indices.end));
    for indices in held {
        if indices.end > end.checked_sub(count)? {
            end = end.min(indices.start);
        }
    }
    Some(end.checked_sub(count)?..end)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_highest_gap_that_is_wide_enough_is_taken() {
        let gap = |count| super::highest_gap(vec![4..6, 8..10, 4..6, 3..4], 10, count);
        assert_eq!([gap(2), gap(3), gap(4)], [Some(6..8), Some(0..3), None]);
    }
}
