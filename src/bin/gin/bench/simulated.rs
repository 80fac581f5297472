//! The options of a simulated benchmark, and what its report says of them.

use crate::sizes::{parse_duration, parse_rate};
use clap::Args;
use gin_rt::Config;
use gin_rt::sim::{LinkModel, Simulation};
use serde::Serialize;
use std::time::Duration;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "With --backend sim")]
pub struct SimOptions {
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

/// What marks a row as simulated.
#[derive(Clone, Debug, Serialize)]
pub struct Simulated {
    seed: u64,
    /// Nothing on the hostile network, whose times mean nothing.
    link_model: Option<String>,
}

impl SimOptions {
    fn link_model(&self) -> Option<LinkModel> {
        let mut model = LinkModel::default();
        model = self.link_latency.into_iter().fold(model, LinkModel::latency);
        model = self.link_bandwidth.into_iter().fold(model, LinkModel::bandwidth);
        model = self.link_rate.into_iter().fold(model, LinkModel::message_rate);
        model = self.node_latency.into_iter().fold(model, LinkModel::node_latency);
        model = self.node_bandwidth.into_iter().fold(model, LinkModel::node_bandwidth);
        (*self != Self { seed: self.seed, ..Self::default() }).then_some(model)
    }

    pub fn simulation(&self, ranks: usize, config: Config) -> (Simulation, Simulated) {
        let seed = self.seed.or(config.chosen_seed()).unwrap_or(0);
        let model = self.link_model();
        let simulation = Simulation::new(ranks).config(&config.seed(seed));
        let simulation =
            model.into_iter().fold(simulation, |it, model| it.link_model(model).unchecked());
        (simulation, Simulated { seed, link_model: model.map(|model| model.to_string()) })
    }
}

impl Simulated {
    pub fn heading(&self) -> String {
        match &self.link_model {
            Some(model) => format!("# SIMULATED, not measured. The link model is {model}."),
            None => format!(
                "# SIMULATED with seed {} on a hostile network, to look for bugs. The times mean nothing; --link-model estimates them.",
                self.seed
            ),
        }
    }
}
