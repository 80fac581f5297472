//! Measures gin-rt, the hardware's floors and the peers in one run, and judges the speed targets.
//!
//! ```sh
//! cargo bench --features cuda,verbs --bench targets
//! ```

mod gpu;
mod no_gpu;
mod part;
mod plot;
mod program;
mod report;
mod sample;
#[path = "../support/mod.rs"]
mod support;
mod target;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use part::{Part, PartError, Settings};
use report::Results;
use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

fn all_parts() -> impl Iterator<Item = &'static Part> {
    gpu::PARTS.iter().chain(no_gpu::PARTS)
}

/// Run it in the repository's root. It exits 1 if a part fails or a target is missed.
#[derive(Parser)]
struct Options {
    /// What to measure [default: all]
    #[arg(ignore_case = true, value_parser = PossibleValuesParser::new(all_parts().map(|part| part.name)))]
    parts: Vec<String>,
    /// The runs of each measure
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// Where results.json and the plots go
    #[arg(long, default_value = "target/targets")]
    out: PathBuf,
    /// Measure nothing, and judge and draw this results.json
    #[arg(long, value_name = "FILE", conflicts_with_all = ["parts", "repeats"])]
    from: Option<PathBuf>,
    /// The gin command, if the programs were built on another machine
    #[arg(long, default_value = env!("CARGO_BIN_EXE_gin"))]
    gin: PathBuf,
    /// A copy of DeepEP's source at commit dd758ca, to compare MoE decoding with
    #[arg(long, value_name = "FOLDER")]
    deepep: Option<PathBuf>,
    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

/// Runs the chosen parts, and prints their samples as they come.
fn measure(options: &Options) -> Results {
    let settings = Settings {
        repeats: options.repeats.into(),
        gin: options.gin.clone(),
        deepep: options.deepep.clone(),
    };
    let is_chosen = |part: &&Part| {
        let mut names = options.parts.iter();
        options.parts.is_empty() || names.any(|name| name.eq_ignore_ascii_case(part.name))
    };
    let mut results = Results { gpu: gpu::gpu_name().ok(), ..Results::default() };
    for Part { name, measure } in all_parts().filter(is_chosen) {
        let started = Instant::now();
        match measure(&settings) {
            Ok(samples) => {
                eprintln!("{name}, in {:.0} s", started.elapsed().as_secs_f64());
                for sample in &samples {
                    let size = sample.case().map_or(String::new(), |case| format!(", {case}"));
                    let figure = report::figure(sample.spread(), &sample.unit);
                    eprintln!("  {}{size}: {figure}", sample.name);
                }
                results.samples.extend(samples);
            }
            Err(PartError::Needs(what)) => {
                eprintln!("skipped: {name} (it needs {what})");
                results.skipped.insert(name.to_string(), what);
            }
            Err(PartError::Failed(why)) => {
                eprintln!("FAILED: {name}: {why}");
                results.failed.insert(name.to_string(), why);
            }
        }
    }
    gpu::stop_mps();
    results
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // `cargo test` runs this program too, with the test harness's flags, which must not be parsed.
    if !std::env::args().any(|argument| argument == "--bench") {
        eprintln!(
            "skipped: targets (it runs under `cargo bench --bench targets`, or with --bench)"
        );
        return Ok(ExitCode::SUCCESS);
    }
    let options = Options::parse();
    fs::create_dir_all(&options.out)?;
    let results = match &options.from {
        Some(file) => serde_json::from_slice(&fs::read(file)?)?,
        None => measure(&options),
    };
    let targets = gpu::TARGETS.iter().chain(no_gpu::TARGETS);
    let verdicts: Vec<_> = targets.map(|target| target.judge(&results.samples)).collect();
    fs::write(options.out.join("results.json"), results.to_json(&verdicts)?)?;
    plot::draw_all(&results, &options.out)?;
    print!("{}", report::table(&verdicts)?);
    let is_good =
        results.failed.is_empty() && verdicts.iter().all(|verdict| verdict.met != Some(false));
    Ok(if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
