//! The keyword arguments of Python's `Moe`.

use crate::errors::invalid;
use gin_rt::DataType;
use gin_rt::collectives::{MoeOptions, RowLayout, ScaleFormat};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// A plan's options, and those of them that give its tensors their shapes.
pub struct Options {
    pub plan: MoeOptions,
    pub format: DataType,
    /// The team, if it is not all ranks.
    pub ranks: Option<Vec<usize>>,
    pub tokens: usize,
    pub hidden: usize,
    pub topk: usize,
    pub experts: usize,
    pub is_by_rank: bool,
    pub scales_by_column: bool,
    scale_format: ScaleFormat,
}

/// The keyword arguments that have yet to be read. One that is `None` counts as missing.
struct Keywords<'py>(Bound<'py, PyDict>);

impl<'py> Keywords<'py> {
    fn take<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<Option<T>> {
        let value = self.0.call_method1("pop", (name, self.0.py().None()))?;
        match value.extract() {
            Ok(value) => Ok(value),
            Err(_) => Err(PyTypeError::new_err(format!("`{name}` cannot be {}", value.repr()?))),
        }
    }

    fn require(&self, name: &str) -> PyResult<usize> {
        self.take(name)?.ok_or_else(|| PyTypeError::new_err(format!("a `Moe` needs `{name}`")))
    }

    /// The value of the choice that is named. The default is the first. A torch dtype names itself.
    fn choose<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
        let Some(given) = self.take::<Bound<PyAny>>(name)? else { return Ok(choices[0].1) };
        let text = given.str()?.to_string();
        for &(known, value) in choices {
            if known == text.trim_start_matches("torch.") {
                return Ok(value);
            }
        }
        let known = Vec::from_iter(choices.iter().map(|(known, _)| known));
        invalid!("`{name}` is {}, but must be one of {known:?}", given.repr()?)
    }
}

impl Options {
    pub fn read(py: Python, keywords: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let keywords = Keywords(keywords.map_or_else(|| Ok(PyDict::new(py)), |it| it.copy())?);
        let tokens = keywords.require("tokens")?;
        let hidden = keywords.require("hidden")?;
        let topk = keywords.require("topk")?;
        let experts = keywords.require("experts")?;
        let modes = [("decode", MoeOptions::decode()), ("prefill", MoeOptions::prefill())];
        let formats = [("bfloat16", DataType::Bf16), ("float8_e4m3fn", DataType::F8E4M3)];
        let layouts = [("expert", RowLayout::ByExpert), ("rank", RowLayout::ByRank)];
        let scale_formats = [
            ("f32", ScaleFormat::F32),
            ("power_of_two", ScaleFormat::PowerOfTwo),
            ("ue8m0", ScaleFormat::Ue8m0),
        ];
        let format = keywords.choose("dtype", &formats)?;
        let layout = keywords.choose("layout", &layouts)?;
        let scale_format = keywords.choose("scale_format", &scale_formats)?;
        let scales_by_column = keywords.take("scales_by_column")?.unwrap_or(false);
        let ranks = keywords.take("ranks")?;

        let mut plan = keywords.choose("mode", &modes)?;
        plan = plan.tokens(tokens).hidden(hidden).topk(topk).experts(experts);
        plan = plan.layout(layout).scale_format(scale_format).scales_by_column(scales_by_column);
        macro_rules! set_if_given {
            ($($name:ident),+) => {$(
                if let Some(value) = keywords.take(stringify!($name))? {
                    plan = plan.$name(value);
                }
            )+};
        }
        set_if_given!(capacity, alignment, ordered, send_weights, expert_slots);
        set_if_given!(cross_once, mask_failures, sms);
        if let Some((unknown, _)) = keywords.0.iter().next() {
            return Err(PyTypeError::new_err(format!("a `Moe` has no option `{unknown}`")));
        }
        Ok(Self {
            plan,
            format,
            ranks,
            tokens,
            hidden,
            topk,
            experts,
            is_by_rank: layout == RowLayout::ByRank,
            scales_by_column,
            scale_format,
        })
    }

    /// The type of the scales' words, and how many a row has.
    pub fn scale_words(&self) -> (Option<DataType>, usize) {
        match (self.format, self.scale_format) {
            (DataType::Bf16, _) => (None, 0),
            (_, ScaleFormat::Ue8m0) => (Some(DataType::I32), self.hidden.div_ceil(512)),
            _ => (Some(DataType::F32), self.hidden.div_ceil(128)),
        }
    }
}
