//! `Buffer<T>` and `Window<T>`, which add a compile-time element type to the untyped handles.

use super::untyped::{MAX_ALIGNMENT, UntypedBuffer, UntypedWindow};
use bytemuck::Pod;
use gin_base::backend::Device;
use gin_base::error::{Error, Result, fail};
use gin_proxy::Memory;
use std::alloc::Layout;
use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

/// The layout of `T`. It does not compile for a type that cannot be an element.
pub(crate) const fn layout_of<T>() -> Layout {
    const {
        assert!(
            size_of::<T>() > 0 && align_of::<T>() <= MAX_ALIGNMENT,
            "elements need a size, and an alignment of at most 256"
        )
    };
    Layout::new::<T>()
}

/// Fails unless the buffer's elements have the size of `T`, and at least its alignment.
fn check_element<T>(buffer: &UntypedBuffer) -> Result<()> {
    let element = buffer.element();
    if element.size() != size_of::<T>() || element.align() < align_of::<T>() {
        fail!(
            InvalidInput,
            "elements of {} bytes that are aligned to {} cannot be used as `{}`",
            element.size(),
            element.align(),
            type_name::<T>()
        );
    }
    Ok(())
}

/// Memory that only this rank's kernels use. A kernel takes it as a `Buffer<T>`.
///
/// Reads and writes first wait for the queued launches that were given this handle, and for the
/// transfers that those issued. If a peer uses the same elements meanwhile, the values are unspecified.
#[repr(transparent)]
pub struct Buffer<T> {
    /// Its elements have passed `check_element::<T>`.
    untyped: UntypedBuffer,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    /// The caller has checked that the elements suit `T`.
    fn from_checked(untyped: &UntypedBuffer) -> &Self {
        // SAFETY: `Buffer<T>` is a transparent wrapper of the untyped handle.
        unsafe { &*std::ptr::from_ref(untyped).cast() }
    }

    /// The same buffer, for the calls that take any element type.
    pub fn untyped(&self) -> &UntypedBuffer {
        &self.untyped
    }
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn zeroed(device: &Arc<dyn Device>, memory: Memory, len: usize) -> Result<Self> {
        UntypedBuffer::zeroed(device, memory, layout_of::<T>(), len)?.try_into()
    }

    #[track_caller]
    pub(crate) fn from_values(device: &Arc<dyn Device>, values: &[T]) -> Result<Self> {
        device.note_call(std::panic::Location::caller());
        let buffer = Self::zeroed(device, Memory::Device, values.len())?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.untyped.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.untyped.is_empty()
    }

    /// The memory that was asked for.
    pub fn memory(&self) -> Memory {
        self.untyped.memory()
    }

    /// The first element's address, for other libraries. In GPU memory it is a device pointer.
    ///
    /// Dropping the handle does not wait for work that uses the pointer. Synchronise after a `cudaMemcpy`
    /// to it before a peer reads the data, since that call can return before the copy has landed.
    pub fn as_ptr(&self) -> *mut T {
        self.untyped.as_ptr().cast()
    }

    /// Copies `values` to the elements from `start` on.
    #[track_caller]
    pub fn write(&self, start: usize, values: &[T]) -> Result<()> {
        self.untyped.write_bytes(start, bytemuck::cast_slice(values))
    }

    /// Fills `values` from the elements from `start` on.
    #[track_caller]
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        self.untyped.read_bytes(start, bytemuck::cast_slice_mut(values))
    }

    /// A copy of all the elements.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        self.read(0, &mut values)?;
        Ok(values)
    }
}

impl<T> Deref for Buffer<T> {
    type Target = UntypedBuffer;

    fn deref(&self) -> &UntypedBuffer {
        &self.untyped
    }
}

impl<T: Pod> TryFrom<UntypedBuffer> for Buffer<T> {
    type Error = Error;

    fn try_from(untyped: UntypedBuffer) -> Result<Self> {
        check_element::<T>(&untyped)?;
        Ok(Self { untyped, element: PhantomData })
    }
}

impl<T> From<Buffer<T>> for UntypedBuffer {
    fn from(buffer: Buffer<T>) -> Self {
        buffer.untyped
    }
}

impl UntypedBuffer {
    /// The same buffer with elements of type `T`, which must have their size.
    pub fn typed<T: Pod>(&self) -> Result<&Buffer<T>> {
        check_element::<T>(self)?;
        Ok(Buffer::from_checked(self))
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}; {}] in {} memory", type_name::<T>(), self.len(), self.memory())
    }
}

/// This rank's copy of memory that all ranks allocated or registered together. A kernel takes it as a `Window<T>`
/// or a `Buffer<T>`, and the host has the methods of a [`Buffer`].
///
/// Dropping it is not collective, and peers can still reach it afterwards. The memory is freed by the
/// first window call after every rank has dropped its copy, or with the communicator once
/// its peers have unmapped it.
/// [`Communicator::deregister`](crate::Communicator::deregister) cuts it off at once.
#[repr(transparent)]
pub struct Window<T> {
    /// Its elements have passed `check_element::<T>`.
    pub(crate) untyped: UntypedWindow,
    element: PhantomData<T>,
}

impl<T> Window<T> {
    /// The same window, for the calls that take any element type.
    pub fn untyped(&self) -> &UntypedWindow {
        &self.untyped
    }

    /// Whether this rank's kernels reach `rank`'s copy with their own loads and stores.
    pub fn is_mapped(&self, rank: usize) -> bool {
        self.untyped.is_mapped(rank)
    }

    /// How the transport reaches this memory, such as `DMA-BUF`. The text is for people.
    pub fn registration(&self) -> &str {
        self.untyped.registration()
    }

    /// A number that tells it from the communicator's other windows, and is the same on every rank.
    pub fn id(&self) -> u64 {
        self.untyped.id()
    }

    /// The number of elements in each rank's copy, in rank order.
    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.untyped.lens()
    }
}

impl<T> Deref for Window<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        Buffer::from_checked(&self.untyped.buffer)
    }
}

impl<T: Pod> TryFrom<UntypedWindow> for Window<T> {
    type Error = Error;

    fn try_from(untyped: UntypedWindow) -> Result<Self> {
        check_element::<T>(&untyped)?;
        Ok(Self { untyped, element: PhantomData })
    }
}

impl<T> From<Window<T>> for UntypedWindow {
    fn from(window: Window<T>) -> Self {
        window.untyped
    }
}

impl UntypedWindow {
    /// The same window with elements of type `T`, which must have their size.
    pub fn typed<T: Pod>(&self) -> Result<&Window<T>> {
        check_element::<T>(self)?;
        // SAFETY: `Window<T>` is a transparent wrapper of the untyped handle.
        Ok(unsafe { &*std::ptr::from_ref(self).cast() })
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "window {:?}", **self)
    }
}
