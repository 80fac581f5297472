//! From the host's arguments to a kernel's parameters.

use crate::memory::{Buffer, Storage, UntypedBuffer, UntypedWindow, Window};
use crate::runtime::Runtime;
use bytemuck::Pod;
use gin_base::backend::Device;
use gin_base::error::{Error, ErrorKind, Result, fail};
use gin_device::Gin;
use gin_device::collective::BufferList;
use gin_proxy::Memory;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{dangling_mut, from_ref};
use std::sync::Arc;

/// Room for this many arguments' memory saves most launches from growing their list.
const USUAL_ARGUMENTS: usize = 24;

/// Collects the memory that a launch must keep alive. Users cannot name it, so the traits are sealed.
pub struct Binder {
    pub(crate) communicator: u64,
    device: Arc<dyn Device>,
    pub(crate) kept: Vec<Arc<Storage>>,
}

impl Binder {
    pub(super) fn new(runtime: &Runtime) -> Self {
        Self {
            communicator: runtime.serial,
            device: runtime.device.clone(),
            kept: Vec::with_capacity(USUAL_ARGUMENTS),
        }
    }
}

/// What can be passed for a kernel parameter of type `P`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for the kernel parameter `{P}`"
)]
pub trait Arg<P> {
    #[doc(hidden)]
    fn bind(self, binder: &mut Binder) -> Result<P>;
}

impl<T: Pod> Arg<T> for T {
    fn bind(self, _: &mut Binder) -> Result<T> {
        Ok(self)
    }
}

/// The kernel sees as many whole elements of its own type as the buffer's bytes hold.
impl<T: Pod> Arg<gin_device::Buffer<T>> for &UntypedBuffer {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Buffer<T>> {
        let device = &self.storage.device;
        if !Arc::ptr_eq(device, &binder.device) && device.identity() != binder.device.identity() {
            fail!(
                InvalidInput,
                "a buffer of {} was passed to a kernel on another device",
                self.storage.device.name()
            );
        }
        binder.kept.push(self.storage.clone());
        let address = self.storage.allocation.kernel_address();
        if !address.is_multiple_of(align_of::<T>() as u64) {
            fail!(
                InvalidInput,
                "a buffer at {address:#x} is not aligned for the kernel's elements"
            );
        }
        let len = self.byte_len().checked_div(size_of::<T>()).unwrap_or(0);
        // SAFETY: the allocation is aligned and holds the elements, and the launch keeps it.
        Ok(unsafe { gin_device::Buffer::from_raw_parts(address as _, len) })
    }
}

impl Arg<gin_device::Buffer<u8>> for &UntypedWindow {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Buffer<u8>> {
        (&self.buffer).bind(binder)
    }
}

impl Arg<gin_device::Window<u8>> for &UntypedWindow {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Window<u8>> {
        self.check_owner(binder.communicator)?;
        let local = (&self.buffer).bind(binder)?;
        let (copies, least_bytes) = self.copies();
        // SAFETY: the launch keeps the window's storage, and so the table and what it points to. The run
        // was read off that table.
        let window = unsafe {
            gin_device::Window::new(local, self.id, copies as _, least_bytes)
                .with_mapped(self.mapped_run())
        };
        let is_across_pcie =
            self.storage.allocation.memory() == Memory::Host && self.storage.device.gpu().is_some();
        Ok(if is_across_pcie { window.with_proxy_adds() } else { window })
    }
}

impl<T: Pod> Arg<gin_device::Buffer<T>> for &Buffer<T> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Buffer<T>> {
        self.untyped().bind(binder)
    }
}

impl<T: Pod> Arg<gin_device::Buffer<T>> for &Window<T> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Buffer<T>> {
        let buffer: &Buffer<T> = self;
        buffer.bind(binder)
    }
}

impl<T: Pod> Arg<gin_device::Window<T>> for &Window<T> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Window<T>> {
        let bytes: gin_device::Window<u8> = self.untyped().bind(binder)?;
        bytes.cast().map_err(|fault| Error::new(ErrorKind::Internal, fault))
    }
}

/// Passes a `&Buffer<T>` or a `&Window<T>` for a kernel parameter of bytes, so that one kernel serves
/// every type of element.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<A>(pub A);

impl<T: Pod> Arg<gin_device::Buffer<u8>> for Bytes<&Buffer<T>> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Buffer<u8>> {
        self.0.untyped().bind(binder)
    }
}

impl<T: Pod> Arg<gin_device::Buffer<u8>> for Bytes<&Window<T>> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Buffer<u8>> {
        self.0.untyped().bind(binder)
    }
}

impl<T: Pod> Arg<gin_device::Window<u8>> for Bytes<&Window<T>> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Window<u8>> {
        self.0.untyped().bind(binder)
    }
}

/// Passes a range of the bytes of an untyped buffer or window, which may have any alignment.
#[derive(Clone, Debug)]
pub struct ByteRange<A>(pub A, pub Range<usize>);

impl Arg<gin_device::Buffer<u8>> for ByteRange<&UntypedBuffer> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Buffer<u8>> {
        let whole: gin_device::Buffer<u8> = self.0.bind(binder)?;
        whole.slice(self.1).map_err(|fault| Error::new(ErrorKind::InvalidInput, fault))
    }
}

impl Arg<gin_device::Window<u8>> for ByteRange<&UntypedWindow> {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Window<u8>> {
        let whole: gin_device::Window<u8> = self.0.bind(binder)?;
        whole.slice(self.1).map_err(|fault| Error::new(ErrorKind::InvalidInput, fault))
    }
}

/// Passes an iterator's buffers for a [`BufferList`].
#[derive(Clone, Debug)]
pub struct Listed<I>(pub I);

impl<I, const N: usize> Arg<BufferList<N>> for Listed<I>
where
    I: Iterator<Item: Arg<gin_device::Buffer<u8>>>,
{
    fn bind(self, binder: &mut Binder) -> Result<BufferList<N>> {
        // SAFETY: it has no elements.
        let mut buffers = [unsafe { gin_device::Buffer::from_raw_parts(dangling_mut(), 0) }; N];
        for (index, buffer) in self.0.enumerate() {
            let Some(place) = buffers.get_mut(index) else {
                fail!(InvalidInput, "the kernel takes a list of at most {N} buffers");
            };
            *place = buffer.bind(binder)?;
        }
        Ok(BufferList(buffers))
    }
}

/// A [`Window`] of any element type, for lists that mix them. A `&dyn AnyWindow` is passed for a
/// `Window<u8>` parameter.
pub trait AnyWindow {
    /// The window without its element type.
    fn untyped(&self) -> &UntypedWindow;

    /// The bytes of one element.
    fn element_size(&self) -> usize {
        self.untyped().element().size()
    }
}

impl AnyWindow for UntypedWindow {
    fn untyped(&self) -> &UntypedWindow {
        self
    }
}

impl<T: Pod> AnyWindow for Window<T> {
    fn untyped(&self) -> &UntypedWindow {
        Window::untyped(self)
    }
}

impl Arg<gin_device::Window<u8>> for &dyn AnyWindow {
    fn bind(self, binder: &mut Binder) -> Result<gin_device::Window<u8>> {
        self.untyped().bind(binder)
    }
}

/// A tuple of [`Arg`]s that suits a kernel's parameters `P`.
#[diagnostic::on_unimplemented(
    message = "the arguments `{Self}` do not suit the kernel's parameters `{P}`",
    note = "pass a tuple with one argument for each parameter after the `Gin`; a tuple of one is `(a,)`"
)]
pub trait Args<P> {
    #[doc(hidden)]
    fn bind_all(self, binder: &mut Binder) -> Result<P>;
    /// Calls `launch` with the address of `gin` and of each parameter, as a GPU's driver takes them.
    #[doc(hidden)]
    fn with_addresses<R>(gin: &Gin, params: &P, launch: impl FnOnce(&[*const c_void]) -> R) -> R;
}

macro_rules! tuples {
    () => {
        tuples!(@one);
    };
    ($arg:ident $param:ident $($rest:ident)*) => {
        tuples!(@one $arg $param $($rest)*);
        tuples!($($rest)*);
    };
    (@one $($arg:ident $param:ident)*) => {
        #[allow(non_snake_case, unused_variables)]
        impl<$($param, $arg: Arg<$param>),*> Args<($($param,)*)> for ($($arg,)*) {
            fn bind_all(self, binder: &mut Binder) -> Result<($($param,)*)> {
                let ($($arg,)*) = self;
                Ok(($($arg.bind(binder)?,)*))
            }

            fn with_addresses<R>(
                gin: &Gin,
                ($($param,)*): &($($param,)*),
                launch: impl FnOnce(&[*const c_void]) -> R,
            ) -> R {
                launch(&[from_ref(gin).cast(), $(from_ref($param).cast()),*])
            }
        }
    };
}

tuples!(A1 P1 A2 P2 A3 P3 A4 P4 A5 P5 A6 P6 A7 P7 A8 P8 A9 P9 A10 P10 A11 P11 A12 P12 A13 P13 A14 P14 A15 P15 A16 P16
    A17 P17 A18 P18 A19 P19 A20 P20 A21 P21 A22 P22 A23 P23 A24 P24);
