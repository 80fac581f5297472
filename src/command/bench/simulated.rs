//! The flags of a simulated benchmark, and what its report says of them.

use crate::Config;
use crate::command::parse::parse_rate;
use crate::sim::{LinkModel, Simulation};
use clap::Args;
use gin_base::units::parse_duration;
use serde::Serialize;
use std::time::Duration;

/// The flags that only `--backend sim` takes.
#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With --backend sim")]
pub struct SimFlags {
    /// The run's seed [default: GIN_SEED, or 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Estimate times from a link model, instead of looking for bugs; each flag below implies it
    #[arg(long)]
    link_model: bool,
    /// One way between nodes [default: 5us]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    link_latency: Option<Duration>,
    /// Of each rank's NIC, in bytes a second; G is 10^9 [default: 50G]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    link_bandwidth: Option<f64>,
    /// Of each rank's NIC, in messages a second [default: 20M]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    link_rate: Option<f64>,
    /// One way within a node [default: 1us]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    node_latency: Option<Duration>,
    /// Of each rank within its node, in bytes a second [default: 300G]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    node_bandwidth: Option<f64>,
}

/// How a run was simulated. It is the `simulated` field of each row.
#[derive(Clone, Debug, Serialize)]
pub struct Simulated {
    seed: u64,
    /// The link model in words. A run that looks for bugs has none, and its times mean nothing.
    link_model: Option<String>,
}

impl SimFlags {
    /// The link model, if any flag but `--seed` was given.
    fn link_model(&self) -> Option<LinkModel> {
        if *self == (Self { seed: self.seed, ..Self::default() }) {
            return None;
        }
        let mut model = LinkModel::default();
        if let Some(latency) = self.link_latency {
            model = model.latency(latency);
        }
        if let Some(bandwidth) = self.link_bandwidth {
            model = model.bandwidth(bandwidth);
        }
        if let Some(rate) = self.link_rate {
            model = model.message_rate(rate);
        }
        if let Some(latency) = self.node_latency {
            model = model.node_latency(latency);
        }
        if let Some(bandwidth) = self.node_bandwidth {
            model = model.node_bandwidth(bandwidth);
        }
        Some(model)
    }

    /// The simulation that these flags ask for, and its description for the report.
    pub fn simulation(&self, ranks: usize, config: Config) -> (Simulation, Simulated) {
        let seed = self.seed.or(config.chosen_seed()).unwrap_or(0);
        let model = self.link_model();
        let mut simulation = Simulation::new(ranks).config(&config.seed(seed));
        if let Some(model) = model {
            simulation = simulation.link_model(model).unchecked();
        }
        (simulation, Simulated { seed, link_model: model.map(|model| model.to_string()) })
    }
}

impl Simulated {
    /// The line that tells a table's reader that the times were not measured.
    pub fn warning(&self) -> String {
        match &self.link_model {
            Some(model) => format!("SIMULATED, not measured. The link model is {model}."),
            None => format!(
                "SIMULATED with seed {} on a hostile network, to look for bugs. The times mean nothing; --link-model estimates them.",
                self.seed
            ),
        }
    }
}
