//! The list of benchmarks, and the check that a flag suits the chosen one.

use super::benchmark::Benchmark;
use super::collective::{grids, moe, standard};
use super::transfer;
use crate::Result;
use crate::command::parse::usage_error;
use clap::ArgMatches;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::parser::ValueSource;

const BENCHMARKS: &[Benchmark] = &[
    transfer::PUT_LATENCY,
    transfer::GET_LATENCY,
    transfer::BANDWIDTH,
    transfer::RATE,
    transfer::BARRIER,
    standard::ALL_TO_ALL,
    standard::ALL_TO_ALL_V,
    standard::ALL_GATHER,
    standard::BROADCAST,
    standard::REDUCE_SCATTER,
    standard::ALL_REDUCE,
    moe::MOE,
    grids::HALO,
    grids::TRANSPOSE,
];

fn possible_value(benchmark: &Benchmark) -> PossibleValue {
    PossibleValue::new(benchmark.name()).aliases(&benchmark.names[1..]).help(benchmark.about)
}

/// Parses a benchmark's name.
pub fn parser() -> impl TypedValueParser<Value = &'static Benchmark> {
    PossibleValuesParser::new(BENCHMARKS.iter().map(possible_value)).try_map(|name| {
        let is_named = |benchmark: &&Benchmark| possible_value(benchmark).matches(&name, true);
        BENCHMARKS.iter().find(is_named).ok_or("no such benchmark")
    })
}

/// Refuses any flag on the command line that is only for other benchmarks than `chosen`.
pub fn check_flags(chosen: &Benchmark, matches: &ArgMatches) -> Result<()> {
    for id in matches.ids() {
        if matches.value_source(id.as_str()) != Some(ValueSource::CommandLine) {
            continue;
        }
        let flag = id.as_str().replace('_', "-");
        let lists_flag = |benchmark: &&Benchmark| benchmark.flags.contains(&flag.as_str());
        let suited: Vec<_> = BENCHMARKS.iter().filter(lists_flag).map(Benchmark::name).collect();
        // A flag that no benchmark lists is for all of them.
        if !suited.is_empty() && !suited.contains(&chosen.name()) {
            return Err(usage_error(format_args!(
                "--{flag} does not apply to {}, only to {}",
                chosen.name(),
                suited.join(", ")
            )));
        }
    }
    Ok(())
}
