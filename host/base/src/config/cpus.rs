//! Lists of CPU cores, in the form that settings and sysfs use.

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
    /// Describes the text that the setting takes.
    pub(super) fn accepts() -> String {
        format!("near, none or a list of cores below {}, such as 2,4-7", CpuSet::MAX_CPU)
    }

    /// Refuses a list that a program has built and that text could not have given.
    pub(super) fn check(&self) -> Result<(), String> {
        match self {
            Self::List(cpus)
                if cpus.is_empty() || cpus.iter().any(|&cpu| cpu >= CpuSet::MAX_CPU) =>
            {
                Err(format!("but it takes {}", Self::accepts()))
            }
            _ => Ok(()),
        }
    }
}

/// Reads a list of cores such as `2,4-7`. An empty list is `None`.
pub fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    // Spaces separate entries, except around a dash.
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
