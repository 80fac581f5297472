//! Tracks which paths to the peers answer probes, and ranks the paths that a lane could move to.

use super::message::{DownPorts, Path};
use std::collections::BTreeMap;
use std::time::Duration;

/// Echoes further apart than this do not show that a path worked in between.
const MAX_ECHO_GAP: Duration = Duration::from_secs(1);

/// The probes of one path to one peer.
#[derive(Default)]
struct PathRecord {
    /// When the last probe was sent.
    probed: Option<Duration>,
    /// When the first and the last probe of an unbroken run of echoes were sent.
    echoed: Option<(Duration, Duration)>,
}

/// The probes of every path that has been tried, by peer and path.
#[derive(Default)]
pub struct ProbeHistory(BTreeMap<(usize, Path), PathRecord>);

impl ProbeHistory {
    /// Returns whether a probe is due. If so, it counts as sent.
    pub fn claim_probe(&mut self, to: (usize, Path), now: Duration, interval: Duration) -> bool {
        let probed = &mut self.0.entry(to).or_default().probed;
        let is_due = probed.is_none_or(|probed| now >= probed + interval);
        if is_due {
            *probed = Some(now);
        }
        is_due
    }

    /// Records the echo of the probe that was sent at `sent`.
    pub fn echoed(&mut self, from: (usize, Path), sent: Duration) {
        let asked = |record: &&mut PathRecord| record.probed.is_some_and(|probed| sent <= probed);
        if let Some(record) = self.0.get_mut(&from).filter(asked) {
            record.echoed = Some(match record.echoed {
                Some((first, last)) if sent <= last + MAX_ECHO_GAP => (first, last.max(sent)),
                _ => (sent, sent),
            });
        }
    }

    /// Returns for how long after `since` the path has been seen to work, if at all.
    pub fn worked(&self, to: (usize, Path), since: Duration) -> Option<Duration> {
        let (first, last) = self.0.get(&to)?.echoed?;
        last.checked_sub(first.max(since))
    }
}

/// How many NICs a rank has, and which of them are down.
#[derive(Clone, Copy, Default)]
pub struct Nics {
    pub count: u8,
    pub down: DownPorts,
}

impl Nics {
    pub fn is_down(self, nic: u8) -> bool {
        self.down.has(nic)
    }

    /// Returns the two most promising NICs, counting from `home`. One that was reported down may be
    /// back, so it comes last but is not left out.
    fn best_two(self, home: u8) -> Vec<u8> {
        let mut nics = Vec::from_iter((home..self.count).chain(0..home.min(self.count)));
        nics.sort_by_key(|&nic| self.is_down(nic));
        nics.truncate(2);
        nics
    }
}

/// Returns the paths for a lane to try, best first. Those that keep its local NIC come before the
/// others.
pub fn candidates(home: Path, ours: Nics, theirs: Nics, avoided: Option<Path>) -> Vec<Path> {
    let mut paths = vec![home];
    for local in ours.best_two(home.local) {
        for remote in theirs.best_two(home.remote) {
            let path = Path { local, remote };
            if path != home {
                paths.push(path);
            }
        }
    }
    paths.retain(|path| !ours.is_down(path.local));
    paths.sort_by_key(|&path| (theirs.is_down(path.remote), Some(path) == avoided));
    paths
}
