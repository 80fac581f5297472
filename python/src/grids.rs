//! What halos and transposes share: their arguments, and the windows behind their arrays.

use crate::errors::invalid;
use crate::rank::Rank;
use crate::tensor::{Dtype, Tensor};
use crate::windows::Symmetric;
use dlpark::ffi::{DLDataType, DLDataTypeCode};
use gin_rt::{Communicator, DataType, Result, Team};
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

impl Dtype {
    /// The type and number of the values in one element. An unknown type is so many bytes.
    pub fn components(self) -> (DataType, usize) {
        let is_complex = self.0.code == DLDataTypeCode::COMPLEX;
        let half = Self(DLDataType::scalar(DLDataTypeCode::FLOAT, self.0.bits / 2));
        let known = if is_complex { half.data_type() } else { self.data_type() };
        let data_type = known.unwrap_or(DataType::U8);
        (data_type, self.size() / data_type.size())
    }
}

impl Rank {
    /// The window at whose start `array` lies.
    pub fn window_of(&self, array: &Tensor) -> PyResult<Arc<Symmetric>> {
        let mut address = array.address;
        // A rank may own no points, and torch gives no address for such a tensor.
        if array.is_torch && array.len() == 0 {
            address = array
                .object
                .call_method0("untyped_storage")?
                .call_method0("data_ptr")?
                .extract()?;
        }
        let symmetric = self.symmetric_at(array, address)?;
        if address != symmetric.window.as_ptr().addr()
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
