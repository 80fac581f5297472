//! The unit of a result: one quantity, measured several times.

use gin_base::units::format_size;
use gin_rt::report::Spread;
use serde::{Deserialize, Serialize};

/// One quantity, measured in each of several runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// It begins with what was measured: `gin.`, `bare.` for the hardware alone, or a peer such as
    /// `nvshmem.`.
    pub name: String,
    /// The message size, if it has one.
    pub bytes: Option<u64>,
    /// The shape of a MoE layer, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<Shape>,
    pub unit: String,
    /// The value in each run.
    pub runs: Vec<f64>,
    /// The hardware, version or settings, where the name does not tell.
    #[serde(default)]
    pub note: String,
}

/// The shape of a MoE layer, as `gin bench moe` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub ranks: u64,
    pub experts: u64,
    /// On each rank.
    pub tokens: u64,
    pub hidden: u64,
    pub skew: f64,
}

impl Sample {
    pub fn new(name: &str, unit: &str, runs: impl IntoIterator<Item = f64>) -> Self {
        let runs = runs.into_iter().collect();
        Self {
            name: name.into(),
            bytes: None,
            shape: None,
            unit: unit.into(),
            runs,
            note: String::new(),
        }
    }

    pub fn with_bytes(self, bytes: usize) -> Self {
        Self { bytes: Some(bytes as u64), ..self }
    }

    pub fn with_note(self, note: impl Into<String>) -> Self {
        Self { note: note.into(), ..self }
    }

    /// Its size or shape in words, if it has one.
    pub fn case(&self) -> Option<String> {
        let Some(Shape { ranks, tokens, hidden, skew, .. }) = self.shape else {
            return self.bytes.map(|bytes| format!("{} bytes", format_size(bytes as usize)));
        };
        let skew = if skew == 0.0 { String::new() } else { format!(", skew {skew}") };
        Some(format!("{ranks} ranks of {tokens} × {hidden}{skew}"))
    }

    pub fn spread(&self) -> Spread {
        Spread::of(&self.runs)
    }
}

/// Keeps the best of the samples that have the same name and size.
pub fn best_of(samples: Vec<Sample>) -> Vec<Sample> {
    let mut best: Vec<Sample> = Vec::new();
    for sample in samples {
        match best.iter_mut().find(|kept| kept.name == sample.name && kept.bytes == sample.bytes) {
            Some(kept) if is_better(&sample, kept) => *kept = sample,
            Some(_) => {}
            None => best.push(sample),
        }
    }
    best
}

/// Times are better when lower, and rates when higher.
fn is_better(sample: &Sample, other: &Sample) -> bool {
    let median = sample.spread().median;
    let other_median = other.spread().median;
    if sample.unit == "us" { median < other_median } else { median > other_median }
}
