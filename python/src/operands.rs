//! A tensor and an operator's name, as the standard collectives and send and receive take them.

use crate::errors::invalid;
use crate::tensor::{Dtype, Tensor};
use crate::windows::Lent;
use dlpark::ffi::{DLDataType, DLDataTypeCode};
use gin_rt::DataType;
use gin_rt::collectives::{ReduceOp, UntypedOperand};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

impl Lent {
    pub fn operand(&self) -> UntypedOperand<'_> {
        let memory = self.window().map_or_else(|| self.buffer().into(), UntypedOperand::from);
        memory.at(self.offset)
    }
}

/// A tensor's contents, counted in one of gin-rt's types.
#[derive(Clone, Copy)]
pub struct Elements {
    pub data_type: DataType,
    pub count: usize,
    /// How many of them one of the tensor's own elements is.
    pub per_element: usize,
}

impl Elements {
    fn of(tensor: &Tensor, data_type: DataType) -> Self {
        let per_element = tensor.dtype.size() / data_type.size();
        Self { data_type, count: tensor.len() * per_element, per_element }
    }

    /// For a call that only copies. A type that gin-rt lacks goes as bytes.
    pub fn to_copy(tensor: &Tensor) -> Self {
        Self::of(tensor, tensor.dtype.data_type().unwrap_or(DataType::U8))
    }

    /// For a reduction. Complex numbers can only be added, which is done part by part.
    pub fn to_reduce(tensor: &Tensor, op: ReduceOp) -> PyResult<Self> {
        let Tensor { name, dtype, .. } = tensor;
        let is_sum = matches!(op, ReduceOp::Sum | ReduceOp::Avg | ReduceOp::PreMulSum(_));
        let numbers = match dtype.0.code {
            DLDataTypeCode::COMPLEX if is_sum => {
                Dtype(DLDataType::scalar(DLDataTypeCode::FLOAT, dtype.0.bits / 2))
            }
            _ => *dtype,
        };
        let Some(data_type) = numbers.data_type() else {
            let message = format!("`{name}` is {dtype}, which cannot be reduced by {op:?}");
            return Err(PyTypeError::new_err(message));
        };
        Ok(Self::of(tensor, data_type))
    }
}

/// The operator of that name. Only a sum can have a `scale`.
pub fn reduce_op(name: &str, scale: Option<f64>) -> PyResult<ReduceOp> {
    Ok(match (name, scale) {
        ("sum", None) => ReduceOp::Sum,
        ("sum", Some(scale)) => ReduceOp::PreMulSum(scale),
        (_, Some(_)) => invalid!("`scale` goes only with the operator \"sum\", not {name:?}"),
        ("avg", _) => ReduceOp::Avg,
        ("prod", _) => ReduceOp::Prod,
        ("min", _) => ReduceOp::Min,
        ("max", _) => ReduceOp::Max,
        ("and", _) => ReduceOp::BitAnd,
        ("or", _) => ReduceOp::BitOr,
        ("xor", _) => ReduceOp::BitXor,
        _ => invalid!("`op` must be sum, avg, prod, min, max, and, or or xor, not {name:?}"),
    })
}
