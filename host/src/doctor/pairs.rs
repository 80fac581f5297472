//! The checks inside a job. The ranks confer through rank 0, since the paths are what is in doubt.

use super::finding::{Finding, Level, Pair, Report, Topic};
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

const TOPIC: Topic = Topic("pairs");

/// Collective: sends data with a signal from every rank to every other, and checks what came.
pub type Probe = fn(&Communicator) -> Result<()>;

/// How one rank fared with one communicator.
#[derive(Clone, Serialize, Deserialize)]
struct Trial {
    /// By rank. Empty if it did not connect.
    paths: Vec<String>,
    error: Option<(ErrorKind, String)>,
}

/// The ranks of a job, each running the doctor.
pub struct Panel<'a> {
    job: &'a Job,
    config: &'a Config,
    rendezvous: Rendezvous,
}

impl<'a> Panel<'a> {
    pub fn meet(job: &'a Job, config: &'a Config) -> Result<Self> {
        // A rank whose trial succeeds waits here for one whose trial times out more than once.
        let rendezvous = Rendezvous::meet(job, 3 * config.timeout, &Monitor::default())?;
        Ok(Self { job, config, rendezvous })
    }

    /// Collective: adds the other ranks' findings and those about pairs.
    pub fn complete(&mut self, report: &mut Report, probe: Probe) -> Result<()> {
        let (places, findings): (Vec<_>, Vec<_>) =
            self.gather((RankLocation::of_process(), report.findings.clone()))?.into_iter().unzip();
        report.hosts = places.iter().map(|place| place.host.clone()).collect();
        report.findings = merge(findings);

        let trials = self.try_out(Communicator::connect(self.job, self.config), probe)?;
        let world = self.job.world;
        let Some((rank, (kind, why))) =
            trials.iter().enumerate().find_map(|(rank, trial)| Some((rank, trial.error.as_ref()?)))
        else {
            let pair = |ranks @ [a, b]: [usize; 2]| Pair {
                ranks,
                path: trials[a].paths.get(b).cloned(),
                error: None,
            };
            let all = (0..world).flat_map(|a| (a + 1..world).map(move |b| [a, b]));
            report.pairs = all.map(pair).collect();
            report.findings.extend(judge_pairs(report, self.config));
            return Ok(());
        };
        // One bad pair fails the whole communicator, so only pairs by themselves show which it is.
        if !matches!(kind, ErrorKind::InvalidInput | ErrorKind::Mismatch) {
            if self.job.rank == 0 {
                warn("the ranks cannot all reach each other; trying each pair by itself");
            }
            report.pairs = self.try_each_pair(&places, probe)?;
            report.findings.extend(judge_pairs(report, self.config));
        }
        if report.pairs.iter().all(|pair| pair.error.is_none()) {
            let summary = format!("the job as a whole fails on rank {rank}: {why}");
            let remedy = "give all ranks the same settings, and mend the other findings";
            report.findings.push(TOPIC.problem(summary, remedy));
        }
        Ok(())
    }

    /// Collective. A launcher ends every rank when one fails, so none may exit before the report is out.
    pub fn part(mut self) {
        let _ = self.gather(()); // The verdict stands whether or not the others hear this.
    }

    fn gather<T: Clone + Serialize + DeserializeOwned>(&mut self, mine: T) -> Result<Vec<T>> {
        Ok(self.rendezvous.exchange(Ok(mine), |mine, _| mine.clone())?.1)
    }

    /// Collective. The communicator lives until every rank is done with its own.
    fn try_out(&mut self, connected: Result<Communicator>, probe: Probe) -> Result<Vec<Trial>> {
        let paths = connected.iter().flat_map(|comm| &comm.placement().paths);
        let error = connected.as_ref().map_err(Clone::clone).and_then(probe).err();
        self.gather(Trial {
            paths: paths.map(Transport::to_string).collect(),
            error: error.map(|error| (error.kind(), error.to_string())),
        })
    }

    /// Collective. In round `r` the ranks that add up to `r` meet, so all pairs have their turn.
    fn try_each_pair(&mut self, places: &[RankLocation], probe: Probe) -> Result<Vec<Pair>> {
        let world = self.job.world;
        let mut pairs = Vec::new();
        for round in 0..world {
            let partner_of = |rank: usize| (round + world - rank) % world;
            let trials = match self.connect_to(partner_of(self.job.rank), places)? {
                Some(connected) => self.try_out(connected, probe)?,
                None => self.gather(Trial { paths: Vec::new(), error: None })?,
            };
            for ranks @ [a, b] in (0..world).map(|a| [a, partner_of(a)]).filter(|[a, b]| a < b) {
                let error = ranks.iter().filter_map(|&rank| {
                    trials[rank].error.as_ref().map(|(_, why)| format!("on rank {rank}: {why}"))
                });
                let error = error.reduce(|first, second| format!("{first}; {second}"));
                let numbering = format!("(ranks 0 and 1 below stand for {a} and {b}) ");
                let numbering = if ranks == [0, 1] { "" } else { &numbering };
                let error = error.map(|error| format!("{numbering}{error}"));
                pairs.push(Pair { ranks, path: trials[a].paths.get(1).cloned(), error });
            }
        }
        pairs.sort_by_key(|pair| pair.ranks);
        Ok(pairs)
    }

    /// Collective: a communicator of two, unless this rank is its own partner and sits out.
    fn connect_to(
        &mut self,
        partner: usize,
        places: &[RankLocation],
    ) -> Result<Option<Result<Communicator>>> {
        let rank = self.job.rank;
        let mut config = self.config.clone();
        let real = Nodes::new(places, None);
        let pretended = Nodes::new(places, config.pretend_node_size);
        let together = |nodes: &Nodes| nodes.node(rank) == nodes.node(partner);
        let own_address = self.rendezvous.choose_address(&config)?;
        let open_root = || {
            let address = if together(&real) { Ipv4Addr::LOCALHOST.into() } else { own_address? };
            Ok((listen_on_free_port(address)?, Token::random()?))
        };
        let opened: Option<Result<_>> = (rank < partner).then(open_root);
        let invitation = opened.as_ref().map(|opened| match opened {
            Ok(((root, _), token)) => Ok((root.to_string(), token.text().to_owned())),
            Err(error) => Err(error.to_string()),
        });
        let for_pair = |_: &(), to| invitation.clone().filter(|_| to == partner || to == rank);
        let ((), mut invitations) = self.rendezvous.exchange(Ok(()), for_pair)?;

        config.set("pretend_node_size", if together(&pretended) { "" } else { "1" })?;
        let connect = |invitation: Result<(String, String), String>| {
            let (root, token) = invitation.map_err(gin_proxy::SetupError)?;
            let job = Job {
                local_rank: self.job.local_rank.or(Some(real.local_rank(rank))),
                listener: opened.and_then(Result::ok).map(|((_, listener), _)| listener),
                ..Job::new(usize::from(rank > partner), 2, &root, &token)?
            };
            Communicator::connect(&job, &config)
        };
        Ok(invitations.swap_remove(rank.min(partner)).map(connect))
    }
}

/// One finding for all the ranks that have it. `findings` is by rank.
fn merge(findings: Vec<Vec<Finding>>) -> Vec<Finding> {
    let mut merged = Vec::new();
    let mut places = BTreeMap::new();
    for (rank, findings) in findings.into_iter().enumerate() {
        for finding in findings {
            let key = (finding.check.clone(), finding.summary.clone(), finding.level as u8);
            let place = *places.entry(key).or_insert_with(|| {
                merged.push(finding);
                merged.len() - 1
            });
            merged[place].ranks.push(rank);
        }
    }
    merged
}

fn judge_pairs(Report { pairs, hosts, .. }: &Report, config: &Config) -> Vec<Finding> {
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
        findings.push(Finding { ranks: ranks.to_vec(), ..TOPIC.problem(summary, remedy) });
    }
    for (path, count) in counts {
        let summary = format!(
            "puts with signals arrive both ways by {path} for {count} of {} pairs, from {} kernels",
            pairs.len(),
            config.backend
        );
        findings.push(if path == "tcp" && config.transport == Transport::Auto {
            TOPIC.at(Level::Warning, summary, "TCP is the slow fallback; see the rdma findings")
        } else {
            TOPIC.ok(summary)
        });
    }
    findings
}
