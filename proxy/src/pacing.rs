//! Decides what a proxy thread does when its engine has no work: go on, yield or sleep.

use crate::activity::Kernels;
use crate::transport::NAP;
use std::time::Duration;

/// With a core of its own, a proxy yields only after this long without work, when a reply is no longer likely.
const YIELD_AFTER: Duration = Duration::from_micros(150);
/// It sleeps only after this long without work.
const SLEEP_AFTER: Duration = Duration::from_millis(2);
/// An idle proxy that loses its core for this long has been competing with a thread that had work.
const LOST_CORE: Duration = Duration::from_micros(500);
/// It then naps for this long, even while a kernel runs, before it tries to spin again.
const CROWDED_FOR: Duration = Duration::from_millis(50);

/// Work that appears within this time of the end of a spin was probably held up by that spin: it comes from a
/// peer's proxy on the same core. Linux puts two there when one wakes the other through a socket.
const JUST_AFTER_SPIN: Duration = Duration::from_micros(50);
/// For this long the proxy then yields as soon as it has no work, so that the other need not wait for its spin.
const SHARED_FOR: Duration = Duration::from_millis(10);

/// How a proxy thread behaves when it has no work.
#[derive(Clone, Copy, Debug)]
pub struct Idle {
    /// Never sleep.
    pub spin: bool,
    /// Yield after every empty step, because the kernels need the same cores.
    pub share_cores: bool,
}

/// What a proxy thread does before its next steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    None,
    Yield,
    /// Sleeps until it is woken or a peer sends something, but no longer than the limit, if there is one.
    Sleep(Option<Duration>),
}

/// One proxy thread's recent history of work and pauses. It has no clock of its own.
pub struct Pacing {
    idle: Idle,
    last_work: Duration,
    /// When the previous round of steps began, if it was followed by a yield.
    yielded_at: Option<Duration>,
    crowded_until: Duration,
    shared_until: Duration,
}

impl Pacing {
    pub fn new(idle: Idle) -> Self {
        Self {
            idle,
            last_work: Duration::ZERO,
            yielded_at: None,
            crowded_until: Duration::ZERO,
            shared_until: Duration::ZERO,
        }
    }

    /// The pause after a round of steps that began at `now`.
    pub fn next(&mut self, now: Duration, worked: bool, kernels: Kernels) -> Pause {
        if let Some(then) = self.yielded_at.take() {
            let was_idle_for = then - self.last_work;
            if now - then >= LOST_CORE {
                self.shared_until = Duration::ZERO;
                if was_idle_for >= SLEEP_AFTER {
                    self.crowded_until = now + CROWDED_FOR;
                }
            } else if worked && (YIELD_AFTER..YIELD_AFTER + JUST_AFTER_SPIN).contains(&was_idle_for)
            {
                self.shared_until = now + SHARED_FOR;
            }
        }
        if worked {
            self.last_work = now;
        }
        let idle_for = now - self.last_work;
        if !self.idle.spin && idle_for >= SLEEP_AFTER {
            match kernels {
                Kernels::Idle => return Pause::Sleep(None),
                Kernels::Unseen => return Pause::Sleep(Some(NAP)),
                Kernels::Running if now < self.crowded_until => return Pause::Sleep(Some(NAP)),
                Kernels::Running => {}
            }
        }
        if self.idle.share_cores || now < self.shared_until || idle_for >= YIELD_AFTER {
            self.yielded_at = Some(now);
            return Pause::Yield;
        }
        Pause::None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN_CORE: Idle = Idle { spin: false, share_cores: false };

    /// The pauses of rounds without work, every 10 µs from `first` to `last`, without repeats.
    fn pauses(pacing: &mut Pacing, [first, last]: [u64; 2], kernels: Kernels) -> Vec<Pause> {
        let mut pauses = Vec::new();
        for microseconds in (first..=last).step_by(10) {
            pauses.push(pacing.next(Duration::from_micros(microseconds), false, kernels));
        }
        pauses.dedup();
        pauses
    }

    #[test]
    fn a_proxy_blocks_with_no_kernel_naps_for_unseen_ones_and_stays_awake_for_a_running_one() {
        let second = |idle, kernels| pauses(&mut Pacing::new(idle), [0, 1_000_000], kernels);
        let awake = [Pause::None, Pause::Yield];
        assert_eq!(second(OWN_CORE, Kernels::Idle), [awake[0], awake[1], Pause::Sleep(None)]);
        assert_eq!(
            second(OWN_CORE, Kernels::Unseen),
            [awake[0], awake[1], Pause::Sleep(Some(NAP))]
        );
        assert_eq!(second(OWN_CORE, Kernels::Running), awake);
        assert_eq!(second(Idle { spin: true, ..OWN_CORE }, Kernels::Idle), awake);
    }

    #[test]
    fn a_proxy_that_loses_its_core_naps_for_a_while_and_then_spins_again() {
        let mut pacing = Pacing::new(OWN_CORE);
        pauses(&mut pacing, [0, 5_000], Kernels::Running);
        let after_a_time_slice = pauses(&mut pacing, [8_000, 100_000], Kernels::Running);
        assert_eq!(after_a_time_slice, [Pause::Sleep(Some(NAP)), Pause::Yield]);
    }

    #[test]
    fn two_proxies_on_one_core_stop_spinning_while_the_other_has_work() {
        // The last yield, the work that follows it, and the pauses after that.
        for (yielded, worked, pause) in [
            (150, 320, Pause::Yield),  // The other proxy answers, and then spins too.
            (170, 180, Pause::Yield),  // It answers, and yields.
            (150, 3_400, Pause::None), // A thread that keeps the core for a time slice is no proxy.
            (900, 910, Pause::None),   // The work has nothing to do with the spin.
        ] {
            let mut pacing = Pacing::new(OWN_CORE);
            pauses(&mut pacing, [0, yielded], Kernels::Running);
            pacing.next(Duration::from_micros(worked), true, Kernels::Running);
            assert_eq!(pauses(&mut pacing, [worked + 10, worked + 100], Kernels::Running), [pause]);
        }
    }

    #[test]
    fn a_long_sleep_does_not_count_as_a_lost_core() {
        let mut pacing = Pacing::new(OWN_CORE);
        pauses(&mut pacing, [0, 5_000], Kernels::Idle);
        assert_eq!(pauses(&mut pacing, [900_000, 999_000], Kernels::Running), [Pause::Yield]);
    }
}
