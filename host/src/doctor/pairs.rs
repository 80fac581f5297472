//! The checks inside a job. The ranks exchange results through rank 0, since the data paths are what is
//! being tested.

use super::finding::{Check, Finding, Level, Pair, Report};
use crate::bootstrap::Rendezvous;
use crate::communicator::Communicator;
use crate::monitor::Monitor;
use gin_base::config::{Config, Transport};
use gin_base::error::{ErrorKind, Result};
use gin_base::job::{Job, Token, listen_on_free_port};
use gin_base::logging::warn;
use gin_base::topology::{Nodes, RankLocation};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

const PAIRS: Check = Check("pairs");

/// Collective: sends data with a signal from every rank to every other, and checks what came.
pub type Probe = fn(&Communicator) -> Result<()>;

/// What came of connecting one communicator and running the probe on it, on one rank.
#[derive(Clone, Serialize, Deserialize)]
struct ProbeResult {
    /// The path to each rank. It is empty if the communicator did not connect.
    paths: Vec<String>,
    error: Option<(ErrorKind, String)>,
}

/// One rank's part in the checks that all ranks of a job run together.
pub struct JobChecks<'a> {
    job: &'a Job,
    config: &'a Config,
    rendezvous: Rendezvous,
}

impl<'a> JobChecks<'a> {
    /// Collective: adds the other ranks' findings to `report`, and those about pairs.
    pub fn run(
        job: &'a Job,
        config: &'a Config,
        report: &mut Report,
        probe: Probe,
    ) -> Result<Self> {
        // A rank whose probe succeeds waits here for one whose probe times out more than once.
        let rendezvous = Rendezvous::meet(job, 3 * config.timeout, &Monitor::default())?;
        let mut checks = Self { job, config, rendezvous };
        checks.complete(report, probe)?;
        Ok(checks)
    }

    fn complete(&mut self, report: &mut Report, probe: Probe) -> Result<()> {
        let (locations, findings): (Vec<_>, Vec<_>) =
            self.gather((RankLocation::of_process(), report.findings.clone()))?.into_iter().unzip();
        report.hosts = locations.iter().map(|place| place.host.clone()).collect();
        report.findings = merge(findings);

        let results = self.run_probe(Communicator::connect(self.job, self.config), probe)?;
        let world = self.job.world;
        let Some((rank, (kind, why))) = results
            .iter()
            .enumerate()
            .find_map(|(rank, trial)| Some((rank, trial.error.as_ref()?)))
        else {
            for (a, result) in results.iter().enumerate() {
                for b in a + 1..world {
                    let path = result.paths.get(b).cloned();
                    report.pairs.push(Pair { ranks: [a, b], path, error: None });
                }
            }
            report.findings.extend(findings_of_pairs(report, self.config));
            return Ok(());
        };
        // One bad pair fails the whole communicator, so only pairs by themselves show which it is.
        if !matches!(kind, ErrorKind::InvalidInput | ErrorKind::Mismatch) {
            if self.job.rank == 0 {
                warn("the ranks cannot all reach each other; trying each pair by itself");
            }
            report.pairs = self.try_each_pair(&locations, probe)?;
            report.findings.extend(findings_of_pairs(report, self.config));
        }
        if report.pairs.iter().all(|pair| pair.error.is_none()) {
            let summary = format!("the job as a whole fails on rank {rank}: {why}");
            let remedy = "give all ranks the same settings, and mend the other findings";
            report.findings.push(PAIRS.problem(summary, remedy));
        }
        Ok(())
    }

    /// Collective: waits for all ranks. A launcher ends every rank when one exits with an error, so none
    /// may exit before the report is out.
    pub fn finish(mut self) {
        let _ = self.gather(()); // The report stands even if this fails.
    }

    fn gather<T: Clone + Serialize + DeserializeOwned>(&mut self, mine: T) -> Result<Vec<T>> {
        Ok(self.rendezvous.exchange(Ok(mine), |mine, _| mine.clone())?.1)
    }

    /// Collective: runs the probe, and returns every rank's result. The communicator lives until every
    /// rank is done with its own.
    fn run_probe(
        &mut self,
        connected: Result<Communicator>,
        probe: Probe,
    ) -> Result<Vec<ProbeResult>> {
        let paths = connected.iter().flat_map(|comm| &comm.placement().paths);
        let error = connected.as_ref().map_err(Clone::clone).and_then(probe).err();
        self.gather(ProbeResult {
            paths: paths.map(Transport::to_string).collect(),
            error: error.map(|error| (error.kind(), error.to_string())),
        })
    }

    /// Collective: connects each pair by itself. In round `r`, the pairs are those whose ranks add up
    /// to `r` modulo the world size.
    fn try_each_pair(&mut self, locations: &[RankLocation], probe: Probe) -> Result<Vec<Pair>> {
        let world = self.job.world;
        let mut pairs = Vec::new();
        for round in 0..world {
            let partner_of = |rank: usize| (round + world - rank) % world;
            let results = match self.connect_to(partner_of(self.job.rank), locations)? {
                Some(connected) => self.run_probe(connected, probe)?,
                None => self.gather(ProbeResult { paths: Vec::new(), error: None })?,
            };
            for ranks @ [a, b] in (0..world).map(|a| [a, partner_of(a)]).filter(|[a, b]| a < b) {
                let mut errors = Vec::new();
                for rank in ranks {
                    if let Some((_, why)) = &results[rank].error {
                        errors.push(format!("on rank {rank}: {why}"));
                    }
                }
                let mut error = (!errors.is_empty()).then(|| errors.join("; "));
                if let Some(error) = error.as_mut().filter(|_| ranks != [0, 1]) {
                    error.insert_str(0, &format!("(ranks 0 and 1 below stand for {a} and {b}) "));
                }
                pairs.push(Pair { ranks, path: results[a].paths.get(1).cloned(), error });
            }
        }
        pairs.sort_by_key(|pair| pair.ranks);
        Ok(pairs)
    }

    /// Collective: connects a communicator of this rank and `partner`. It is `None` if this rank is its
    /// own partner, and sits out.
    fn connect_to(
        &mut self,
        partner: usize,
        locations: &[RankLocation],
    ) -> Result<Option<Result<Communicator>>> {
        let rank = self.job.rank;
        let mut config = self.config.clone();
        let real = Nodes::new(locations, None);
        let pretended = Nodes::new(locations, config.pretend_node_size);
        let together = |nodes: &Nodes| nodes.node(rank) == nodes.node(partner);
        let own_address = self.rendezvous.choose_address(&config)?;
        let open_root = || {
            let address = if together(&real) { Ipv4Addr::LOCALHOST.into() } else { own_address? };
            Ok((listen_on_free_port(address)?, Token::random()?))
        };
        let opened: Option<Result<_>> = (rank < partner).then(open_root);
        let root_and_token = opened.as_ref().map(|opened| match opened {
            Ok(((root, _), token)) => Ok((root.to_string(), token.text().to_owned())),
            Err(error) => Err(error.to_string()),
        });
        let for_pair = |_: &(), to| root_and_token.clone().filter(|_| to == partner || to == rank);
        let ((), mut roots_and_tokens) = self.rendezvous.exchange(Ok(()), for_pair)?;

        config.set("pretend_node_size", if together(&pretended) { "" } else { "1" })?;
        let connect = |root_and_token: Result<(String, String), String>| {
            let (root, token) = root_and_token.map_err(gin_proxy::SetupError)?;
            let job = Job {
                local_rank: self.job.local_rank.or(Some(real.local_rank(rank))),
                listener: opened.and_then(Result::ok).map(|((_, listener), _)| listener),
                ..Job::new(usize::from(rank > partner), 2, &root, &token)?
            };
            Communicator::connect(&job, &config)
        };
        Ok(roots_and_tokens.swap_remove(rank.min(partner)).map(connect))
    }
}

/// Merges equal findings into one that lists their ranks. `findings` is by rank.
fn merge(findings: Vec<Vec<Finding>>) -> Vec<Finding> {
    let mut merged = Vec::new();
    let mut indices = BTreeMap::new();
    for (rank, findings) in findings.into_iter().enumerate() {
        for finding in findings {
            let key = (finding.check.clone(), finding.summary.clone(), finding.level as u8);
            let index = *indices.entry(key).or_insert_with(|| {
                merged.push(finding);
                merged.len() - 1
            });
            merged[index].ranks.push(rank);
        }
    }
    merged
}

/// A problem for each pair that failed, and a summary for each path of those that did not.
fn findings_of_pairs(Report { pairs, hosts, .. }: &Report, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut counts = BTreeMap::new();
    for Pair { ranks: ranks @ [a, b], path, error } in pairs {
        let Some(why) = error else {
            *counts.entry(path.as_deref().unwrap_or("?")).or_insert(0) += 1;
            continue;
        };
        let summary =
            format!("rank {a} on {} and rank {b} on {} cannot talk: {why}", hosts[*a], hosts[*b]);
        let remedy = "compare the two hosts' interfaces and GIDs, and check the routes, firewalls and MTUs between them";
        findings.push(Finding { ranks: ranks.to_vec(), ..PAIRS.problem(summary, remedy) });
    }
    for (path, count) in counts {
        let summary = format!(
            "puts with signals arrive both ways by {path} for {count} of {} pairs, from {} kernels",
            pairs.len(),
            config.backend
        );
        findings.push(if path == "tcp" && config.transport == Transport::Auto {
            PAIRS.at(Level::Warning, summary, "TCP is the slow fallback; see the rdma findings")
        } else {
            PAIRS.ok(summary)
        });
    }
    findings
}
