//! Speed targets, and the check of a run's samples against them.

use crate::sample::Sample;
use gin_rt::report::Spread;
use serde::Serialize;

/// The values that meet a target.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    /// The value is only reported.
    None,
}

/// A bound on the median of one of gin-rt's samples, or on its ratio to the median of another sample.
#[derive(Clone, Copy)]
pub struct Target {
    title: &'static str,
    /// The name of gin-rt's sample.
    ours: &'static str,
    /// The name of the sample that it is divided by.
    beside: Option<&'static str>,
    /// The least and the greatest size that is judged.
    sizes: [u64; 2],
    bound: Bound,
    alternative: Option<&'static Target>,
}

impl Target {
    pub const fn new(title: &'static str, ours: &'static str, bound: Bound) -> Self {
        Self { title, ours, beside: None, sizes: [0, u64::MAX], bound, alternative: None }
    }

    /// Bounds the ratio to the sample named `other`.
    pub const fn relative_to(self, other: &'static str) -> Self {
        Self { beside: Some(other), ..self }
    }

    /// Judges only this size. Otherwise a sample with several sizes is judged at its worst.
    pub const fn at_bytes(self, bytes: u64) -> Self {
        self.between_bytes(bytes, bytes)
    }

    /// Judges the worst of the sizes from `least` to `most`.
    pub const fn between_bytes(self, least: u64, most: u64) -> Self {
        Self { sizes: [least, most], ..self }
    }

    /// Counts the target as met if `other` is.
    pub const fn or_else(self, other: &'static Self) -> Self {
        Self { alternative: Some(other), ..self }
    }

    pub fn judge(&self, samples: &[Sample]) -> Verdict {
        let measured = self.worst_comparison(samples);
        let met = match (&measured, self.bound) {
            (Some(measured), Bound::AtLeast(least)) => Some(measured.value >= least),
            (Some(measured), Bound::AtMost(most)) => Some(measured.value <= most),
            (None, _) | (_, Bound::None) => None,
        };
        if met == Some(false)
            && let Some(alternative) = self.alternative
        {
            let verdict = alternative.judge(samples);
            if verdict.met == Some(true) {
                return verdict;
            }
        }
        Verdict { title: self.title, target: self.bound, measured, met }
    }

    /// The comparison at the size where gin-rt does worst.
    fn worst_comparison(&self, samples: &[Sample]) -> Option<Comparison> {
        let is_judged = |sample: &&Sample| {
            let [least, most] = self.sizes;
            sample.name == self.ours && (least..=most).contains(&sample.bytes.unwrap_or(0))
        };
        let badness = |comparison: &Comparison| match self.bound {
            Bound::AtLeast(_) => -comparison.value,
            _ => comparison.value,
        };
        let comparisons =
            samples.iter().filter(is_judged).filter_map(|ours| self.compare(ours, samples));
        comparisons.max_by(|a, b| badness(a).total_cmp(&badness(b)))
    }

    /// Nothing if the target is a ratio, and the other sample is missing at the size of `ours`.
    fn compare(&self, ours: &Sample, samples: &[Sample]) -> Option<Comparison> {
        let ours = Figure::of(ours);
        let Some(name) = self.beside else {
            return Some(Comparison { value: ours.spread.median, ours, beside: None });
        };
        let is_match = |other: &&Sample| {
            other.name == name && (other.bytes.is_none() || other.bytes == ours.bytes)
        };
        let beside = Figure::of(samples.iter().find(is_match)?);
        let value = ours.spread.median / beside.spread.median;
        Some(Comparison { ours, beside: Some(beside), value })
    }
}

/// The summary of one sample.
#[derive(Serialize)]
pub struct Figure {
    pub name: String,
    pub bytes: Option<u64>,
    pub unit: String,
    #[serde(flatten)]
    pub spread: Spread,
}

impl Figure {
    fn of(sample: &Sample) -> Self {
        let name = sample.name.clone();
        let unit = sample.unit.clone();
        Self { name, bytes: sample.bytes, unit, spread: sample.spread() }
    }
}

/// The figures that a target was judged on.
#[derive(Serialize)]
pub struct Comparison {
    pub ours: Figure,
    pub beside: Option<Figure>,
    /// What the target bounds: our median, or that over the other's.
    pub value: f64,
}

/// A target and how it fared: one row of the table.
#[derive(Serialize)]
pub struct Verdict {
    pub title: &'static str,
    pub target: Bound,
    pub measured: Option<Comparison>,
    /// Nothing if it was not measured, or has no bound.
    pub met: Option<bool>,
}
