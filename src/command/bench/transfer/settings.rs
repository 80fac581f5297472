//! The settings of a transfer benchmark.

use crate::command::bench::benchmark::Request;
use crate::command::parse::usage_error;
use crate::{Memory, Result};

/// Which of the transfer benchmarks runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    PutLatency,
    GetLatency,
    Bandwidth,
    Rate,
    Barrier,
}

impl Kind {
    fn default_sizes(self) -> &'static [usize] {
        match self {
            Self::PutLatency | Self::GetLatency => &[8, 512, 4 << 10, 64 << 10],
            Self::Bandwidth => &[4 << 10, 64 << 10, 1 << 20],
            Self::Rate => &[8],
            Self::Barrier => &[0, 8],
        }
    }

    /// What the reported times are the times of.
    pub fn describe_round(self) -> &'static str {
        match self {
            Self::PutLatency => {
                "round trip: a put with a signal each way, each checked by its receiver"
            }
            Self::GetLatency => "round trip: a get and its flush",
            Self::Barrier => {
                "one round: a put to the next rank, unless it is empty, and a barrier of all ranks"
            }
            Self::Bandwidth | Self::Rate => {
                "one round: its puts one way, then a signal and the peer's answer"
            }
        }
    }
}

/// The flags of a transfer benchmark, checked and with their defaults filled in.
#[derive(Debug)]
pub struct Settings {
    pub kind: Kind,
    pub memory: Memory,
    pub sizes: Vec<usize>,
    /// The initiator, which starts and times each round, and the responder.
    pub pair: [usize; 2],
    pub contexts: usize,
    pub is_simulated: bool,
}

impl Settings {
    pub fn new(kind: Kind, request: &Request) -> Result<Self> {
        let &Request { flags, ranks, is_simulated } = request;
        if ranks < 2 {
            return Err(usage_error(format_args!(
                "a benchmark needs at least 2 ranks, not {ranks}"
            )));
        }
        let [initiator, responder] = flags.pair;
        if initiator.max(responder) >= ranks {
            return Err(usage_error(format_args!(
                "--pair is {initiator},{responder}, but {ranks} ranks count from 0 to {}",
                ranks - 1
            )));
        }
        Ok(Self {
            kind,
            memory: flags.memory.into(),
            sizes: request.sizes().unwrap_or(kind.default_sizes()).to_vec(),
            pair: flags.pair,
            contexts: flags.contexts.unwrap_or(1),
            is_simulated,
        })
    }
}
