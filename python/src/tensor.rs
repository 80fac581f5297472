//! [`Tensor`]: what a call needs to know of a torch tensor or a NumPy array.

use crate::errors::invalid;
use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType, DLPackExchangeAPI, DLTensor};
use gin_rt::DataType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};
use smallvec::SmallVec;
use std::fmt;

/// No storage is this long, so a higher address is not merely an offset.
const LARGEST_STORAGE: usize = 1 << 40;

/// A shape, or strides in elements.
pub type Dims = SmallVec<[usize; 4]>;

/// Where a tensor is, or where a communicator's kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// A tensor's element type. It can be any that DLPack has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dtype(pub DLDataType);

impl Dtype {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        (usize::from(self.0.bits) * usize::from(self.0.lanes)).div_ceil(8)
    }

    /// gin-rt's name for it, if it has one.
    pub fn data_type(self) -> Option<DataType> {
        DATA_TYPES.iter().find(|(_, dtype)| *dtype == self.0).map(|&(data_type, _)| data_type)
    }

    /// The type and number of the values in one element. An unknown type is so many bytes.
    pub fn components(self) -> (DataType, usize) {
        let is_complex = self.0.code == DLDataTypeCode::COMPLEX;
        let half = Self(DLDataType::scalar(DLDataTypeCode::FLOAT, self.0.bits / 2));
        let known = if is_complex { half.data_type() } else { self.data_type() };
        let data_type = known.unwrap_or(DataType::U8);
        (data_type, self.size() / data_type.size())
    }
}

const DATA_TYPES: &[(DataType, DLDataType)] = &[
    (DataType::Bf16, DLDataType::scalar(DLDataTypeCode::BFLOAT, 16)),
    (DataType::F32, DLDataType::F32),
    (DataType::F16, DLDataType::scalar(DLDataTypeCode::FLOAT, 16)),
    (DataType::F64, DLDataType::F64),
    (DataType::I64, DLDataType::I64),
    (DataType::I32, DLDataType::I32),
    (DataType::I8, DLDataType::I8),
    (DataType::U8, DLDataType::U8),
    (DataType::U32, DLDataType::U32),
    (DataType::U64, DLDataType::U64),
    (DataType::I16, DLDataType::I16),
    (DataType::U16, DLDataType::U16),
    (DataType::Bool, DLDataType::BOOL),
    (DataType::F8E4M3, DLDataType::F8E4M3FN),
    (DataType::F8E5M2, DLDataType::F8E5M2),
];

impl From<DataType> for Dtype {
    fn from(data_type: DataType) -> Self {
        let known = DATA_TYPES.iter().find(|(known, _)| *known == data_type);
        let opaque = DLDataType::scalar(DLDataTypeCode::UINT, 8 * data_type.size() as u8);
        Self(known.map_or(opaque, |&(_, dtype)| dtype))
    }
}

/// The name that torch and NumPy give it.
impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bits = self.0.bits;
        match self.0.code {
            DLDataTypeCode::INT => write!(f, "int{bits}"),
            DLDataTypeCode::UINT => write!(f, "uint{bits}"),
            DLDataTypeCode::FLOAT => write!(f, "float{bits}"),
            DLDataTypeCode::BFLOAT => write!(f, "bfloat{bits}"),
            DLDataTypeCode::COMPLEX => write!(f, "complex{bits}"),
            DLDataTypeCode::BOOL => f.write_str("bool"),
            DLDataTypeCode::FLOAT8_E4M3FN => f.write_str("float8_e4m3fn"),
            DLDataTypeCode::FLOAT8_E5M2 => f.write_str("float8_e5m2"),
            DLDataTypeCode(code) => write!(f, "DLPack's type {code} of {bits} bits"),
        }
    }
}

/// A tensor argument: its memory and layout when the call was made.
pub struct Tensor<'py> {
    pub object: Bound<'py, PyAny>,
    /// The argument's name, for errors.
    pub name: &'static str,
    pub address: usize,
    pub device: Device,
    pub dtype: Dtype,
    pub shape: Dims,
    pub strides: Dims,
    /// Whether it came by the C table, as torch's do. Otherwise it is taken to be NumPy's.
    pub is_torch: bool,
    is_read_only: bool,
}

/// The table of C functions by which a framework lends its tensors and names its current stream.
pub fn exchange_api(class: &Bound<PyType>) -> PyResult<Option<&'static DLPackExchangeAPI>> {
    let Some(capsule) = class.getattr_opt(intern!(class.py(), "__dlpack_c_exchange_api__"))? else {
        return Ok(None);
    };
    let table = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
    // SAFETY: DLPack says that a capsule of this name holds a table that lives as long as the process.
    // Its header is the same in every version.
    let table = unsafe { table.cast::<DLPackExchangeAPI>().as_ref() };
    Ok((table.header.version.major == 1).then_some(table))
}

impl<'py> Tensor<'py> {
    /// Reads the argument `name`, which may have any strides that are not negative.
    pub fn strided(object: &Bound<'py, PyAny>, name: &'static str) -> PyResult<Self> {
        let py = object.py();
        let unusable = |cause: PyErr| {
            let error =
                PyTypeError::new_err(format!("`{name}` cannot be used: {}", cause.value(py)));
            error.set_cause(py, Some(cause));
            error
        };
        let class = object.get_type();
        if let Some(view) =
            exchange_api(&class)?.and_then(|api| api.dltensor_from_py_object_no_sync)
        {
            let mut raw = DLTensor::default();
            // SAFETY: the table belongs to the object's class, and `raw` has room for the answer.
            if unsafe { view(object.as_ptr().cast(), &mut raw) } != 0 {
                return Err(unusable(PyErr::fetch(py)));
            }
            // SAFETY: the framework has just filled it in.
            let tensor = Self { is_torch: true, ..unsafe { Self::of(object, name, &raw) }? };
            tensor.check_has_memory()?;
            tensor.check_not_lazy()?;
            return Ok(tensor);
        }
        if !object.hasattr(intern!(py, "__dlpack__"))? {
            return Err(PyTypeError::new_err(format!(
                "`{name}` must be a torch tensor or a NumPy array, not {}",
                class.name()?
            )));
        }
        let imported = dlpark::python::from_dlpack(object.as_borrowed(), None, Some(false));
        let imported = imported.map_err(unusable)?;
        let raw = match &imported {
            // SAFETY: it is only read, while `imported` owns it.
            dlpark::python::ImportedDlpack::Legacy(managed) => unsafe { managed.tensor() },
            // SAFETY: the same.
            dlpark::python::ImportedDlpack::Versioned(managed) => unsafe { managed.tensor() },
        };
        // SAFETY: the framework has filled it in.
        let tensor = unsafe { Self::of(object, name, raw) }?;
        if tensor.device != Device::Cpu {
            invalid!("`{name}` is on a GPU, so it must be a tensor of torch 2.11 or later");
        }
        Ok(Self { is_read_only: imported.flags().contains(DlpackFlags::READ_ONLY), ..tensor })
    }

    /// Reads an argument that a call only reads. It must be contiguous.
    pub fn input(object: &Bound<'py, PyAny>, name: &'static str) -> PyResult<Self> {
        let tensor = Self::strided(object, name)?;
        if !tensor.is_contiguous() {
            invalid!(
                "`{name}` must be contiguous, but has the shape {:?} and the strides {:?}",
                tensor.shape,
                tensor.strides
            );
        }
        Ok(tensor)
    }

    /// Reads an argument that a call writes to. It must be contiguous.
    pub fn output(object: &Bound<'py, PyAny>, name: &'static str) -> PyResult<Self> {
        let tensor = Self::input(object, name)?;
        tensor.check_writable()?;
        Ok(tensor)
    }

    pub fn check_writable(&self) -> PyResult<()> {
        if self.is_read_only {
            invalid!("`{}` is read-only", self.name);
        }
        Ok(())
    }

    /// # Safety
    /// `raw` describes `object` as DLPack says.
    unsafe fn of(object: &Bound<'py, PyAny>, name: &'static str, raw: &DLTensor) -> PyResult<Self> {
        let device = match raw.device.device_type {
            DLDeviceType::CPU | DLDeviceType::CUDAHOST => Device::Cpu,
            DLDeviceType::CUDA => Device::Cuda(raw.device.device_id as usize),
            _ => invalid!("`{name}` is neither on the CPU nor on a CUDA device"),
        };
        let mut shape = Dims::new();
        for dimension in 0..raw.ndim as usize {
            // SAFETY: the caller's contract.
            shape.push(unsafe { *raw.shape.add(dimension) } as usize);
        }
        let mut strides = contiguous_strides(&shape);
        for (dimension, stride) in strides.iter_mut().enumerate() {
            if !raw.strides.is_null() && shape[dimension] > 1 {
                // SAFETY: the caller's contract.
                let Ok(given) = usize::try_from(unsafe { *raw.strides.add(dimension) }) else {
                    invalid!("`{name}` has a negative stride");
                };
                *stride = given;
            }
        }
        let tensor = Self {
            object: object.clone(),
            name,
            address: raw.data.addr() + raw.byte_offset as usize,
            device,
            dtype: Dtype(raw.dtype),
            shape,
            strides,
            is_torch: false,
            is_read_only: false,
        };
        let (number, _) = tensor.dtype.components();
        if !tensor.address.is_multiple_of(number.size()) {
            invalid!("`{name}` is not aligned to its elements of {} bytes", tensor.dtype.size());
        }
        Ok(tensor)
    }

    /// A wrapper such as DTensor has no memory, and a view of freed storage has only its offset for an address.
    fn check_has_memory(&self) -> PyResult<()> {
        if self.len() == 0 || self.address >= LARGEST_STORAGE {
            return Ok(());
        }
        let offset: usize =
            self.object.call_method0(intern!(self.object.py(), "storage_offset"))?.extract()?;
        if self.address <= offset.saturating_mul(self.dtype.size()) {
            invalid!(
                "`{}` has no memory of its own; pass a plain tensor, such as a DTensor's `to_local()`",
                self.name
            );
        }
        Ok(())
    }

    /// torch conjugates lazily, by a flag that DLPack drops. The imaginary part of such a tensor is
    /// negated by another, and is contiguous only if it has one element.
    fn check_not_lazy(&self) -> PyResult<()> {
        let py = self.object.py();
        let flag = match self.dtype.0.code {
            DLDataTypeCode::COMPLEX => intern!(py, "is_conj"),
            DLDataTypeCode::FLOAT if self.len() == 1 => intern!(py, "is_neg"),
            _ => return Ok(()),
        };
        if self.object.call_method0(flag)?.is_truthy()? {
            invalid!(
                "`{}` is a lazy conjugate; call `resolve_conj()` or `resolve_neg()` on it",
                self.name
            );
        }
        Ok(())
    }

    /// An address by which to find the memory that it lies in. torch gives none for a tensor without elements,
    /// so for that it is the storage's.
    pub fn place(&self) -> PyResult<usize> {
        if self.is_torch && self.len() == 0 {
            return self
                .object
                .call_method0("untyped_storage")?
                .call_method0("data_ptr")?
                .extract();
        }
        Ok(self.address)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The bytes from its first element to the end of its last.
    pub fn span(&self) -> usize {
        if self.len() == 0 {
            return 0;
        }
        let last: usize =
            self.shape.iter().zip(&self.strides).map(|(len, stride)| (len - 1) * stride).sum();
        (last + 1) * self.dtype.size()
    }

    /// Whether its elements are in row-major order, with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.len() == 0 || self.strides == contiguous_strides(&self.shape)
    }

    /// Fails with a `TypeError` unless its elements have that type.
    pub fn check_dtype(&self, expected: impl Into<Dtype>) -> PyResult<()> {
        let expected = expected.into();
        if self.dtype != expected {
            let Self { name, dtype, .. } = self;
            return Err(PyTypeError::new_err(format!("`{name}` must be {expected}, not {dtype}")));
        }
        Ok(())
    }

    /// Fails unless it is on `device`.
    pub fn check_device(&self, device: Device) -> PyResult<()> {
        if self.device != device {
            invalid!("`{}` is on {}, but the communicator is on {device}", self.name, self.device);
        }
        Ok(())
    }
}

/// The strides of a row-major array of that shape.
pub fn contiguous_strides(shape: &[usize]) -> Dims {
    let mut strides = Dims::from_elem(1, shape.len());
    for dimension in (1..shape.len()).rev() {
        strides[dimension - 1] = strides[dimension].saturating_mul(shape[dimension].max(1));
    }
    strides
}
