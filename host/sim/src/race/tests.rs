//! The example in this module's documentation, made of direct calls to the checker.

use super::*;
use crate::finding::FindingKind;
use crate::memory::allocate;
use gin_device::abi::{WindowId, opcode};
use gin_device::observe::{AddTarget, Addition, EventIndex, Flush, Transfer, WindowOffset};
use gin_proxy::Allocation;
use std::panic::Location;
use std::sync::Arc;

const BYTES: u64 = 64;

/// Two ranks with one thread and one window each. Members have the numbers of their ranks.
struct Example {
    checker: RaceChecker,
    a: ThreadClock,
    b: ThreadClock,
    src: Arc<Allocation>,
    dst: Arc<Allocation>,
}

impl Example {
    /// A has stored, put and signalled, and the signal has arrived.
    fn after_the_signal() -> Self {
        let mut checker = RaceChecker::new(0);
        let [mut a, b] = [0, 1].map(|rank| {
            ThreadClock::new(Actor::stream(rank, 0).thread(0, 0), VectorClock::default())
        });
        let [src, dst] = [0, 1].map(|process| {
            let window = Arc::new(allocate(BYTES).unwrap());
            checker.track(&window, 0, MemoryLabel { what: "window", process, made_at: None });
            window
        });
        assert_eq!(access(&mut checker, &mut a, &src, AccessKind::Store), None);

        let at = Location::caller();
        let no_call =
            OperationCall { context: (0, 0), peer: 1, transfer: None, addition: None, at };
        let transfer = Transfer {
            opcode: opcode::PUT,
            remote: WindowOffset { window: WindowId::new(0, 0), offset: 0 },
            local_address: Some(src.address()),
            len: BYTES,
            value: 0,
            counter: None,
        };
        let put = OperationCall { transfer: Some((transfer, dst.address())), ..no_call };
        assert!(checker.issue(&mut a, &put).is_ok());

        let addition = Addition { to: AddTarget::Signal(0), amount: 1, is_weak: false };
        let target = SignalTarget::Indexed { member: 1, index: 0 };
        let signal = OperationCall { addition: Some((addition, target)), ..no_call };
        let Ok(Some(update)) = checker.issue(&mut a, &signal) else {
            panic!("a signal has an update")
        };
        checker.update_arrived(&update, 1);
        Self { checker, a, b, src, dst }
    }
}

/// The kind of race that an access to all of `window` makes, if it makes one.
fn access(
    checker: &mut RaceChecker,
    thread: &mut ThreadClock,
    window: &Allocation,
    kind: AccessKind,
) -> Option<FindingKind> {
    let addresses = window.address()..window.address() + BYTES;
    let race = checker.access(thread, addresses, kind, Location::caller()).err()?;
    Some(race.accesses[0].race_kind(&race.accesses[1]))
}

#[test]
fn a_wait_lets_the_receiver_read_but_does_not_free_the_source() {
    let Example { mut checker, mut a, mut b, src, dst } = Example::after_the_signal();
    checker.observe_signal(&mut b, 1, 0, Some(0), Some(1));
    assert_eq!(access(&mut checker, &mut b, &dst, AccessKind::Load), None);
    let race = access(&mut checker, &mut a, &src, AccessKind::Store);
    assert_eq!(race, Some(FindingKind::SourceOverwritten));
}

#[test]
fn a_flush_frees_the_source_but_does_not_let_the_receiver_read() {
    let Example { mut checker, mut a, mut b, src, dst } = Example::after_the_signal();
    let started = EventIndex(checker.time());
    checker.flush(&mut a, 0, Flush { first: 0, end: 1, peer: None, is_quiet: false, started });
    assert_eq!(access(&mut checker, &mut a, &src, AccessKind::Store), None);
    b.acquire_from(&a);
    let race = access(&mut checker, &mut b, &dst, AccessKind::Load);
    assert_eq!(race, Some(FindingKind::UncoveredRead));
}
