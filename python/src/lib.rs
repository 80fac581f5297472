//! `gin_rt._native`, the native module of the Python package. It turns tensors into buffers and windows, and
//! calls gin-rt's untyped API. It links no framework: tensors come and go by DLPack.
//!
//! | Module | Does |
//! |---|---|
//! | `errors`, `waits` | Exceptions, and waits that release the GIL and end on Ctrl-C |
//! | `tensor`, `export` | Reads a framework's tensor, and makes one of gin-rt's memory |
//! | `owners` | Keeps registered tensors alive |
//! | `rank`, `streams`, `windows` | An open communicator, on which calls lend tensors and queue work |
//! | `handle`, `plan` | Closing a communicator, and its plans with it |
//! | `communicator`, `symmetric`, `transfers` | The methods of Python's `Communicator` |
//! | `operands`, `standard`, `point_to_point` | Its collectives, and send and receive |
//! | `kernel_errors` | Raises a kernel's error in Python's main thread |
//! | `grids`, `halo`, `pencils` | Python's `Halo` and `Pencils` |
//! | `moe` | Python's `Moe` |

#[cfg(feature = "command")]
mod command;
mod communicator;
mod errors;
mod export;
mod grids;
mod halo;
mod handle;
mod kernel_errors;
mod moe;
mod operands;
mod owners;
mod pencils;
mod plan;
mod point_to_point;
mod rank;
mod standard;
mod streams;
mod symmetric;
mod tensor;
mod transfers;
mod waits;
mod windows;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<communicator::Communicator>()?;
    moe::add_classes(module)?;
    module.add_class::<halo::Halo>()?;
    module.add_class::<pencils::Pencils>()?;
    module.add_function(wrap_pyfunction!(export::empty_cache, module)?)?;
    module.add_function(wrap_pyfunction!(handle::close_all, module)?)?;
    #[cfg(feature = "command")]
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    Ok(())
}
