//! Sets of cores, as settings and sysfs spell them.

use rustix::thread::CpuSet;

/// The cores that proxy threads run on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProxyCpus {
    /// Those nearest the rank's GPU, if they are known and the process may use enough of them.
    Near,
    /// Wherever the thread that connects may run.
    Unpinned,
    /// These, by the operating system's numbers. Each thread gets one to itself if there are enough
    /// for all ranks of the host, and otherwise they all share them.
    List(Vec<usize>),
}

impl ProxyCpus {
    pub(super) fn accepts() -> String {
        format!("near, none or a list of cores below {}, such as 2,4-7", CpuSet::MAX_CPU)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        match &*text.to_lowercase() {
            "near" => Some(Self::Near),
            "none" | "off" => Some(Self::Unpinned),
            _ => parse_cpu_list(text).map(Self::List),
        }
    }

    pub(super) fn is_valid(&self) -> bool {
        let Self::List(cpus) = self else { return true };
        !cpus.is_empty() && cpus.iter().all(|&cpu| cpu < CpuSet::MAX_CPU)
    }
}

/// Reads a list such as `2,4-7`, which is not empty.
pub fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let text = text.split('-').map(str::trim).collect::<Vec<_>>().join("-");
    let mut cpus = Vec::new();
    for range in text.split([',', ' ']).filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: usize = first.parse().ok()?;
        let last: usize = last.parse().ok()?;
        if first > last || last >= CpuSet::MAX_CPU {
            return None;
        }
        cpus.extend(first..=last);
    }
    (!cpus.is_empty()).then_some(cpus)
}
