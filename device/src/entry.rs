//! A kernel's entry point: the traits and functions that `#[kernel]` expands to.

use crate::comm::Signal;
use crate::fault::Fault;
use crate::gin::Gin;
use crate::memory::{Buffer, Window};
use crate::team::Team;
use bytemuck::Pod;
use core::any::type_name;

/// A type that a kernel can take: a [`Window`], a [`Buffer`], a [`Team`], a [`Signal`] or any [`Pod`] value.
///
/// # Safety
/// It has the same layout on the host and the GPU. Only gin-rt implements it.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot take `{Self}`",
    note = "kernels take `Window<T>`, `Buffer<T>`, `Team`, `Signal` and `Pod` values such as integers, floats and arrays"
)]
pub unsafe trait Param: Copy + 'static {
    /// The size and alignment of the elements that it points to, if any.
    #[doc(hidden)]
    const ELEMENT: [usize; 2] = [0; 2];
}

// SAFETY: a `Pod` has a defined layout.
unsafe impl<T: Pod> Param for T {}
// SAFETY: `repr(C)`, and both sides have 64-bit pointers.
unsafe impl<T: Pod> Param for Buffer<T> {
    const ELEMENT: [usize; 2] = [size_of::<T>(), align_of::<T>()];
}
// SAFETY: `repr(C)`, and both sides have 64-bit pointers.
unsafe impl<T: Pod> Param for Window<T> {
    const ELEMENT: [usize; 2] = [size_of::<T>(), align_of::<T>()];
}
// SAFETY: `repr(C)`, and both sides have 64-bit pointers.
unsafe impl Param for Team {}
// SAFETY: `repr(C)`, and a `usize` has 64 bits on both sides.
unsafe impl Param for Signal {}

/// A kernel's launch handle. `#[kernel]` implements it for a type that has the function's name.
///
/// # Safety
/// The PTX entry of the given name takes a [`Gin`] and then exactly `Params`.
pub unsafe trait Kernel: 'static {
    /// The function's parameters after the [`Gin`], as a tuple.
    type Params: Copy + 'static;
    /// The function's name.
    const NAME: &'static str;
    #[doc(hidden)]
    const ENTRY: &'static str;
    #[doc(hidden)]
    const MAX_THREADS: usize;
    #[doc(hidden)]
    const PARAM_TYPES: &'static [ParamType];
    #[doc(hidden)]
    fn call(gin: Gin, params: Self::Params) -> Result<(), Fault>;
}

/// The type of a kernel's parameter, as one build sees it.
///
/// A kernel's crate is compiled for the host and again for the GPU, and a Cargo feature or a `cfg` can
/// make the same source mean different types. So the PTX carries each parameter's fingerprint, which
/// the host compares with its own.
#[derive(Clone, Copy, Debug)]
pub struct ParamType {
    /// The type's name. It is a function, since only a nightly compiler gives the name in a
    /// constant.
    pub name: fn() -> &'static str,
    /// Its size and alignment, and then those of its elements.
    layout: [usize; 4],
}

impl ParamType {
    /// Fails to compile unless a kernel can take a `T`.
    pub const fn of<T: Param>() -> Self {
        assert!(size_of::<T>() > 0, "a kernel cannot take a value of no size");
        let [element_size, element_align] = T::ELEMENT;
        let layout = [size_of::<T>(), align_of::<T>(), element_size, element_align];
        Self { name: type_name::<T>, layout }
    }

    /// A hash of the type's name and layout.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint_with((self.name)())
    }

    /// The fingerprint of `T`, for a constant in the PTX.
    #[cfg(gin_panic_handler)]
    pub const fn fingerprint_of<T: Param>() -> u64 {
        Self::of::<T>().fingerprint_with(type_name::<T>())
    }

    /// FNV-1a, over the name's bytes and then the layout's numbers.
    const fn fingerprint_with(&self, name: &str) -> u64 {
        let name = name.as_bytes();
        let mut hash = 0xcbf2_9ce4_8422_2325_u64;
        let mut index = 0;
        while index < name.len() + self.layout.len() {
            let next = match index.checked_sub(name.len()) {
                None => name[index] as u64,
                Some(number) => self.layout[number] as u64,
            };
            hash = (hash ^ next).wrapping_mul(0x100_0000_01b3);
            index += 1;
        }
        hash
    }
}

/// Runs one thread of a kernel, and records its fault. `#[kernel]` calls this, and so must an entry
/// that is written without it, before it uses its `Gin`.
#[inline(always)]
pub fn enter(gin: Gin, body: impl FnOnce(Gin) -> Result<(), Fault>) {
    #[cfg(target_arch = "nvptx64")]
    let mut note = core::mem::MaybeUninit::<crate::fault::Note>::uninit();
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: every launch has room for the header, and all its threads store the same values.
    unsafe {
        let header = crate::abi::SharedHeader::of_block();
        crate::arch::store(
            &raw mut (*header).launch,
            [gin.view.record as u64, gin.view.state as u64],
            16,
        );
        // This zeroes `helping` too.
        crate::arch::store((&raw mut (*header).note).cast(), [note.as_mut_ptr() as u64, 0], 16);
    }
    // SAFETY: the same view. Making the handle again lets the compiler fold its other fields away.
    if let Err(fault) = body(unsafe { Gin::new(gin.view) }) {
        gin.raise(fault);
    }
}

#[cfg(all(target_arch = "nvptx64", gin_panic_handler))]
#[panic_handler]
fn record_and_exit(info: &core::panic::PanicInfo) -> ! {
    use crate::abi::{FaultRecord, SharedHeader};
    let place = info.location().map_or(("", 0), |place| (place.file(), place.line()));
    // Formatting would put all of `core::fmt` into every kernel, so only plain text is kept.
    let message = info.message().as_str().unwrap_or("");
    // SAFETY: this thread's `enter` stored the pointers of the running launch.
    unsafe {
        let [record, state] = crate::arch::load(&raw const (*SharedHeader::of_block()).launch, 16);
        FaultRecord::raise(
            record as _,
            state as _,
            Fault::of_kernel(crate::fault::FaultKind::Panic),
            place,
            message,
        );
    }
    crate::arch::exit()
}
