//! A kernel's entry point: the traits and functions that `#[kernel]` expands to.

use crate::abi::{LaunchView, SharedHeader};
use crate::arch;
use crate::comm::Signal;
use crate::fault::{Fault, FaultKind};
use crate::gin::Gin;
use crate::memory::{Buffer, Window};
use crate::team::Team;
use bytemuck::Pod;
use core::any::type_name;
use core::ops::ControlFlow;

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
// SAFETY: `repr(C)`, and its buffers are parameters.
unsafe impl<const N: usize> Param for crate::collective::BufferList<N> {}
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
    /// The name of its entry in the PTX, for an application that launches it with its own CUDA calls.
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
/// that is written without it: once, around all its uses of the `Gin`.
///
/// If the `Gin` comes from a device handle that has been released, `body` does not run.
#[inline(always)]
pub fn enter(gin: Gin, body: impl FnOnce(Gin) -> Result<(), Fault>) {
    #[cfg(all(target_arch = "nvptx64", not(feature = "extern-calls")))]
    let mut details = core::mem::MaybeUninit::<crate::fault::DetailsSlot>::uninit();
    #[cfg(all(target_arch = "nvptx64", not(feature = "extern-calls")))]
    let details_slot = details.as_mut_ptr() as u64;
    #[cfg(any(not(target_arch = "nvptx64"), feature = "extern-calls"))]
    let details_slot = 0;

    if start_thread(&gin.view, details_slot).is_break() {
        return;
    }
    // SAFETY: the same view. Making the handle again lets the compiler fold its other fields away.
    if let Err(fault) = body(unsafe { Gin::new(gin.view) }) {
        gin.raise(fault);
    }
}

/// Fills the block's header, waits for the stream's previous kernel, and stops the thread if the view is
/// that of a released device handle.
#[inline(always)]
fn start_thread(view: &LaunchView, details_slot: u64) -> ControlFlow<()> {
    if cfg!(target_arch = "nvptx64") {
        let header = SharedHeader::of_block();
        // SAFETY: every block has a header, and all its threads store the same values.
        unsafe {
            arch::store(&raw mut (*header).launch, [view.record as u64, view.state as u64], 16);
            // This zeroes `helping` too.
            arch::store((&raw mut (*header).details_slot).cast(), [details_slot, 0], 16);
        }
    }
    #[cfg(gin_sm90)]
    arch::await_previous_kernel();
    // The first word is all that the record needs, and every thread stores the same.
    let released = Fault::head_of_kernel(FaultKind::HandleReleased);
    // SAFETY: the word is never freed. The host leaves in it the address of a record that lives as long
    // as the communicator, and afterwards one that is never mapped, at which the device stops the kernel.
    unsafe { arch::stop_if_redirected(view.release_word, released) }
}

/// The two halves of [`enter`], for a kernel in another language that calls Rust through
/// `extern "C"` functions.
///
/// Each thread calls [`begin`](extern_calls::begin) once. After that, a function needs no set-up of
/// its own: it makes its call on the `Gin`, and passes the outcome to
/// [`record`](extern_calls::record).
#[cfg(all(target_arch = "nvptx64", feature = "extern-calls"))]
pub mod extern_calls {
    use super::{Fault, FaultKind, Gin, start_thread};

    /// Prepares the calling thread for its other calls. If `gin` comes from a device handle that has
    /// been released, this records a fault and ends the thread.
    #[inline(always)]
    pub fn begin(gin: &Gin) {
        _ = start_thread(&gin.view, 0); // On a GPU, it returns only to continue.
    }

    /// Records a fault as if the kernel had returned it, and gives its kind, for a status code.
    #[inline(always)]
    pub fn record<T>(gin: &Gin, outcome: Result<T, Fault>) -> Result<T, FaultKind> {
        outcome.map_err(|fault| {
            gin.raise(fault);
            fault.kind()
        })
    }
}

#[cfg(all(target_arch = "nvptx64", gin_panic_handler))]
#[panic_handler]
fn record_and_exit(info: &core::panic::PanicInfo) -> ! {
    let place = info.location().map_or(("", 0), |place| (place.file(), place.line()));
    // Formatting would put all of `core::fmt` into every kernel, so only plain text is kept.
    let message = info.message().as_str().unwrap_or("");
    // SAFETY: this thread's `enter` stored the pointers of the running launch.
    unsafe {
        let [record, state] = arch::load(&raw const (*SharedHeader::of_block()).launch, 16);
        crate::abi::FaultRecord::raise(
            record as _,
            state as _,
            Fault::of_kernel(FaultKind::Panic),
            place,
            message,
        );
    }
    arch::exit()
}
