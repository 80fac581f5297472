//! The benchmarks' names, and which flags suit which.

use super::collective::{BENCHMARKS, Benchmark};
use super::{Bench, usage};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::parser::ValueSource;
use clap::{ArgMatches, ValueEnum};
use gin_rt::Result;

#[derive(Clone, Copy)]
pub enum Choice {
    Transfer(Bench),
    Collective(&'static Benchmark),
}

impl Choice {
    fn all() -> impl Iterator<Item = Self> {
        let transfers = Bench::value_variants().iter().copied().map(Self::Transfer);
        transfers.chain(BENCHMARKS.iter().map(Self::Collective))
    }

    fn value(self) -> PossibleValue {
        match self {
            Self::Transfer(bench) => bench.to_possible_value().unwrap_or_default(),
            Self::Collective(Benchmark { names, about, .. }) => {
                PossibleValue::new(names[0]).aliases(&names[1..]).help(about)
            }
        }
    }

    fn name(self) -> String {
        self.value().get_name().into()
    }

    /// Whether it takes a flag that not every benchmark does.
    fn takes(self, flag: &str) -> bool {
        match self {
            Self::Transfer(Bench::Bandwidth | Bench::Rate) if flag == "contexts" => true,
            Self::Transfer(_) => ["memory", "sizes", "pair"].contains(&flag),
            Self::Collective(benchmark) => benchmark.flags.contains(&flag),
        }
    }

    pub fn parser() -> impl TypedValueParser<Value = Self> {
        PossibleValuesParser::new(Self::all().map(Self::value)).try_map(|name| {
            Self::all().find(|it| it.value().matches(&name, true)).ok_or("no such benchmark")
        })
    }

    /// Refuses the flags that are only for other benchmarks.
    pub fn check_flags(self, given: &ArgMatches) -> Result<()> {
        let typed = |id: &&str| given.value_source(id) == Some(ValueSource::CommandLine);
        for flag in given.ids().map(|id| id.as_str()).filter(typed).map(|id| id.replace('_', "-")) {
            let takers: Vec<_> = Self::all().filter(|it| it.takes(&flag)).map(Self::name).collect();
            if !takers.is_empty() && !self.takes(&flag) {
                let name = self.name();
                let takers = takers.join(", ");
                return Err(usage(format!("--{flag} does not apply to {name}, only to {takers}")));
            }
        }
        Ok(())
    }
}
