//! What halos and transposes share: their arguments, and the windows behind their arrays.

use crate::errors::invalid;
use crate::rank::Rank;
use crate::tensor::Tensor;
use crate::windows::Symmetric;
use gin_rt::{Communicator, Result, Team};
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};
use std::sync::Arc;

/// The team of those `ranks`, or of all.
pub fn team_of(comm: &Communicator, ranks: Option<&[usize]>) -> Result<Team> {
    ranks.map_or_else(|| comm.world(), |ranks| comm.team(ranks))
}

/// A tuple of slices, for indexing an array.
pub fn slices<'py>(
    py: Python<'py>,
    starts: &[usize],
    lens: &[usize],
) -> PyResult<Bound<'py, PyTuple>> {
    let mut slices = Vec::new();
    for (start, len) in starts.iter().zip(lens) {
        slices.push(py.get_type::<PySlice>().call1((start, start + len))?);
    }
    PyTuple::new(py, slices)
}

impl Rank {
    /// The window at whose start `array` lies.
    pub fn window_of(&self, array: &Tensor) -> PyResult<Arc<Symmetric>> {
        let symmetric = self.symmetric(array)?;
        if array.place()? != symmetric.window.as_ptr().addr()
            || symmetric.starts.iter().any(|&start| start != 0)
        {
            invalid!(
                "`{}` must begin where its symmetric tensor does, and on every rank at a multiple of 16 bytes",
                array.name
            );
        }
        Ok(symmetric)
    }
}
