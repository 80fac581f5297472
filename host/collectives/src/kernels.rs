//! The PTX of the collectives' kernels, which the build script has compiled.

use gin_host::{Kernels, include_kernels};

pub static MOE_KERNELS: Kernels = include_kernels!("gin-moe-kernels");
pub static REGION_KERNELS: Kernels = include_kernels!("gin-region-kernels");
pub static STANDARD_KERNELS: Kernels = include_kernels!("gin-standard-kernels");

/// The PTX of every family, for the tests that inspect it.
pub static KERNELS: [&Kernels; 3] = [&MOE_KERNELS, &REGION_KERNELS, &STANDARD_KERNELS];
