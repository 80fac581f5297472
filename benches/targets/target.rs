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

impl Bound {
    /// Whether `value` meets it, or nothing if there is no bound.
    fn is_met_by(self, value: f64) -> Option<bool> {
        match self {
            Self::AtLeast(least) => Some(value >= least),
            Self::AtMost(most) => Some(value <= most),
            Self::None => None,
        }
    }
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

    /// Judges only this size. Otherwise a sample with several sizes or shapes is judged at its worst.
    pub const fn at_bytes(self, bytes: u64) -> Self {
        self.between_bytes(bytes, bytes)
    }

    /// Judges the worst of the sizes from `least` to `most`.
    pub const fn between_bytes(self, least: u64, most: u64) -> Self {
        Self { sizes: [least, most], ..self }
    }

    /// Counts the target as met at each size where `other` is.
    pub const fn or_else(self, other: &'static Self) -> Self {
        Self { alternative: Some(other), ..self }
    }

    pub fn judge(&self, samples: &[Sample]) -> Verdict {
        let [least, most] = self.sizes;
        let is_judged = |sample: &&Sample| {
            sample.name == self.ours && (least..=most).contains(&sample.bytes.unwrap_or(0))
        };
        let mut comparisons = Vec::new();
        // The alternative's comparisons, at the sizes where only it is met.
        let mut excused = Vec::new();
        for ours in samples.iter().filter(is_judged) {
            let Some(comparison) = self.compare(ours, samples) else { continue };
            let excuse = self.alternative.and_then(|alternative| {
                alternative.compare(ours, samples).filter(|it| alternative.is_met_by(it))
            });
            match excuse {
                Some(excuse) if !self.is_met_by(&comparison) => excused.push(excuse),
                _ => comparisons.push(comparison),
            }
        }
        let has_several = comparisons.len() + excused.len() > 1;
        let verdict = self.verdict_on_worst(comparisons, has_several);
        match self.alternative {
            Some(alternative) if verdict.met != Some(false) && !excused.is_empty() => {
                alternative.verdict_on_worst(excused, has_several)
            }
            _ => verdict,
        }
    }

    fn is_met_by(&self, comparison: &Comparison) -> bool {
        self.bound.is_met_by(comparison.value) == Some(true)
    }

    /// If the target `has_several` sizes or shapes, the title names the worst.
    fn verdict_on_worst(&self, comparisons: Vec<Comparison>, has_several: bool) -> Verdict {
        let badness = |comparison: &Comparison| match self.bound {
            Bound::AtLeast(_) => -comparison.value,
            _ => comparison.value,
        };
        let measured = comparisons.into_iter().max_by(|a, b| badness(a).total_cmp(&badness(b)));
        let met = measured.as_ref().and_then(|worst| self.bound.is_met_by(worst.value));
        let title = match measured.as_ref().and_then(|worst| worst.case.as_ref()) {
            Some(case) if has_several => format!("{} (worst: {case})", self.title),
            _ => self.title.into(),
        };
        Verdict { title, target: self.bound, measured, met }
    }

    /// Nothing if the target is a ratio, and the other sample is missing at the size and shape of `ours`.
    fn compare(&self, ours: &Sample, samples: &[Sample]) -> Option<Comparison> {
        let mut value = ours.spread().median;
        let mut beside = None;
        if let Some(name) = self.beside {
            let is_match = |other: &&Sample| {
                let has_its_size = other.bytes.is_none() || other.bytes == ours.bytes;
                other.name == name && has_its_size && other.shape == ours.shape
            };
            let other = samples.iter().find(is_match)?;
            value /= other.spread().median;
            beside = Some(Figure::of(other));
        }
        Some(Comparison { case: ours.case(), ours: Figure::of(ours), beside, value })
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
    /// The size or shape, in words.
    pub case: Option<String>,
    pub ours: Figure,
    pub beside: Option<Figure>,
    /// What the target bounds: our median, or that over the other's.
    pub value: f64,
}

/// A target and how it fared: one row of the table.
#[derive(Serialize)]
pub struct Verdict {
    pub title: String,
    pub target: Bound,
    pub measured: Option<Comparison>,
    /// Nothing if it was not measured, or has no bound.
    pub met: Option<bool>,
}
