//! The PTX of kernel crates, and entries of PTX that another compiler has built.

use crate::error::{Result, fail};
use gin_device::{Gin, Kernel, Param};
use std::marker::PhantomData;

/// The PTX of one kernel crate, from [`include_kernels!`](crate::include_kernels).
#[derive(Clone, Copy)]
pub struct Kernels {
    pub(crate) name: &'static str,
    /// The PTX for sm_70 and up.
    pub(crate) portable: &'static str,
    /// The PTX for sm_90 and up, with a driver for CUDA 12.7.
    pub(crate) sm90: &'static str,
    /// Whether it comes from `from_ptx`. Such PTX may use the same names for its entries as other PTX.
    pub(crate) foreign: bool,
}

impl Kernels {
    /// What `include_kernels!` calls.
    ///
    /// # Safety
    /// `gin-build` compiled both texts from the crate that the host's launch handles come from.
    #[doc(hidden)]
    pub const unsafe fn new(
        name: &'static str,
        portable: &'static str,
        sm90: &'static str,
    ) -> Self {
        Self { name, portable, sm90, foreign: false }
    }

    /// PTX that was built elsewhere, such as by rust-cuda. Its entries are launched through
    /// [`ForeignKernel`]. `name` must differ from that of any other such PTX in the process.
    ///
    /// Modules stay loaded until the process ends, so text that is read at run time can be leaked.
    pub const fn from_ptx(name: &'static str, ptx: &'static str) -> Self {
        Self { name, portable: ptx, sm90: ptx, foreign: true }
    }

    /// The PTX for sm_70 and up, for an application that loads it with its own CUDA calls. It is empty
    /// without the `cuda` feature.
    pub const fn ptx(&self) -> &'static str {
        self.portable
    }

    /// As [`ptx`](Self::ptx), but faster on sm_90 and up. It needs a driver for CUDA 12.7.
    pub const fn ptx_sm90(&self) -> &'static str {
        self.sm90
    }

    /// The name of the kernel crate, or the one that was given to `from_ptx`.
    #[doc(hidden)]
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it comes from `from_ptx`.
    #[doc(hidden)]
    pub const fn is_foreign(&self) -> bool {
        self.foreign
    }

    /// The same kernels as an older GPU would run them.
    #[doc(hidden)]
    pub const fn portable_only(self) -> Self {
        Self { sm90: self.portable, ..self }
    }

    /// Checks `K`'s parameter types against both texts, as its first launch on a GPU would.
    #[doc(hidden)]
    pub fn check_parameters<K: Kernel>(&self) -> Result<()> {
        for text in self.texts() {
            let Some(in_ptx) = crate::ptx::fingerprints(text).remove(K::ENTRY) else {
                fail!(InvalidInput, "`{}` has no kernel `{}`", self.name, K::NAME);
            };
            crate::ptx::check_parameters(K::PARAM_TYPES, &in_ptx)?;
        }
        Ok(())
    }

    /// The PTX for sm_70 and for sm_90. Both are empty without the `cuda` feature.
    #[doc(hidden)]
    pub const fn texts(&self) -> [&'static str; 2] {
        [self.portable, self.sm90]
    }
}

/// An entry of PTX that was built elsewhere. `P` is the tuple of its parameters after the `Gin`, as
/// a kernel sees them. It runs only on the CUDA backend.
pub struct ForeignKernel<P> {
    pub(crate) module: &'static str,
    pub(crate) entry: &'static str,
    params: PhantomData<fn(P)>,
}

/// A tuple of up to 24 kernel parameters.
pub trait Params: Copy + 'static {
    #[doc(hidden)]
    const SIZES: &'static [usize];
}

/// Implements [`Params`] for the tuple of these types, and for each shorter one.
macro_rules! tuples {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first: Param, $($rest: Param),*)?> Params for ($($first, $($rest,)*)?) {
            const SIZES: &'static [usize] = &[$(size_of::<$first>(), $(size_of::<$rest>()),*)?];
        }
        $(tuples!($($rest)*);)?
    };
}

tuples!(P1 P2 P3 P4 P5 P6 P7 P8 P9 P10 P11 P12 P13 P14 P15 P16 P17 P18 P19 P20 P21 P22 P23 P24);

impl<P: Params> ForeignKernel<P> {
    /// The entry of that name in `kernels`, which come from [`Kernels::from_ptx`] and are also given to
    /// [`Config::kernels`](crate::Config::kernels). It fails if the parameters' sizes do not match.
    ///
    /// # Safety
    /// The entry takes a `Gin` and then exactly `P`, and is sound for any such arguments. It was built
    /// with this release of `gin-device`, and runs its body through `gin_device::enter`.
    pub unsafe fn new(kernels: &Kernels, entry: &'static str) -> Result<Self> {
        let name = kernels.name;
        if !kernels.foreign {
            fail!(InvalidInput, "`{name}` does not come from `Kernels::from_ptx`");
        }
        let entries = crate::ptx::entries(kernels.portable);
        let Some((_, sizes)) = entries.iter().find(|(found, _)| found == entry) else {
            let names: Vec<_> = entries.iter().map(|(found, _)| found).collect();
            fail!(InvalidInput, "`{name}` has no entry `{entry}`, only {names:?}");
        };
        let expected = [&[size_of::<Gin>()], P::SIZES].concat();
        if *sizes != expected {
            fail!(
                InvalidInput,
                "the parameters of `{entry}` have {sizes:?} bytes, but a `Gin` and the given ones have {expected:?}"
            );
        }
        Ok(Self { module: name, entry, params: PhantomData })
    }
}

impl<P> ForeignKernel<P> {
    /// The names of its PTX and of its entry there.
    #[doc(hidden)]
    pub fn module_and_entry(&self) -> (&'static str, &'static str) {
        (self.module, self.entry)
    }
}

impl<P> std::fmt::Debug for ForeignKernel<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ForeignKernel({})", self.entry)
    }
}

impl std::fmt::Debug for Kernels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Kernels({})", self.name)
    }
}

/// The [`Kernels`] of the package that this crate's `build.rs` gave to `gin_build::compile`.
///
/// ```text
/// let config = Config::from_env()?.kernels(gin_rt::include_kernels!("my-kernels"));
/// ```
#[macro_export]
macro_rules! include_kernels {
    ($package:literal) => {{
        let name = $package;
        let portable = include_str!(concat!(env!("OUT_DIR"), "/", $package, ".sm_70.ptx"));
        let sm90 = include_str!(concat!(env!("OUT_DIR"), "/", $package, ".sm_90.ptx"));
        // SAFETY: `gin-build` wrote these files.
        unsafe { $crate::Kernels::new(name, portable, sm90) }
    }};
}
