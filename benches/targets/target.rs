//! The targets, and whether a run's samples meet them.

use crate::sample::Sample;
use gin_rt::report::Spread;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    /// It is only reported.
    None,
}

/// A bound on a sample's median, or on its ratio to another's.
#[derive(Clone, Copy)]
pub struct Target {
    title: &'static str,
    ours: &'static str,
    beside: Option<&'static str>,
    bytes: Option<u64>,
    bound: Bound,
    alternative: Option<&'static Target>,
}

impl Target {
    pub const fn new(title: &'static str, ours: &'static str, bound: Bound) -> Self {
        Self { title, ours, beside: None, bytes: None, bound, alternative: None }
    }

    pub const fn times(self, other: &'static str) -> Self {
        Self { beside: Some(other), ..self }
    }

    /// Without this, a sample with several sizes is judged at its worst.
    pub const fn at_bytes(self, bytes: u64) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    /// Meeting `other` is as good.
    pub const fn or_else(self, other: &'static Self) -> Self {
        Self { alternative: Some(other), ..self }
    }

    pub fn judge(&self, samples: &[Sample]) -> Verdict {
        let named = |name| samples.iter().filter(move |sample| sample.name == name);
        let compared = |ours: &Sample| {
            let fits = |other: &&Sample| other.bytes.is_none() || other.bytes == ours.bytes;
            let beside = match self.beside {
                Some(name) => Some(Figure::of(named(name).find(fits)?)),
                None => None,
            };
            let ours = Figure::of(ours);
            let value = ours.spread.median / beside.as_ref().map_or(1.0, |it| it.spread.median);
            Some(Comparison { ours, beside, value })
        };
        let badness = |it: &Comparison| match self.bound {
            Bound::AtLeast(_) => -it.value,
            _ => it.value,
        };
        let measured = named(self.ours)
            .filter(|sample| self.bytes.is_none() || sample.bytes == self.bytes)
            .filter_map(compared)
            .max_by(|a, b| badness(a).total_cmp(&badness(b)));
        let met = measured.as_ref().and_then(|measured| match self.bound {
            Bound::AtLeast(least) => Some(measured.value >= least),
            Bound::AtMost(most) => Some(measured.value <= most),
            Bound::None => None,
        });
        match self.alternative.map(|other| other.judge(samples)) {
            Some(other) if met == Some(false) && other.met == Some(true) => other,
            _ => Verdict { title: self.title, target: self.bound, measured, met },
        }
    }
}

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

#[derive(Serialize)]
pub struct Comparison {
    pub ours: Figure,
    pub beside: Option<Figure>,
    /// What the target bounds: our median, or that over the other's.
    pub value: f64,
}

#[derive(Serialize)]
pub struct Verdict {
    pub title: &'static str,
    pub target: Bound,
    pub measured: Option<Comparison>,
    pub met: Option<bool>,
}
