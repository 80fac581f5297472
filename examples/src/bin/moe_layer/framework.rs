//! A stand-in for the application's framework, which has its own stream and allocator. Here that is
//! the `cust` crate on a GPU, and plain vectors on the CPU. gin-rt only borrows from it.

use gin_rt::device::Pod;
use gin_rt::{Buffer, Communicator, Memory, Result, Stream};

/// The application's stream and allocator.
pub struct Framework<'a> {
    comm: &'a Communicator,
    /// gin-rt's handle to the application's stream. It is declared first, so that it is dropped before
    /// the stream itself.
    pub stream: Stream,
    #[cfg(feature = "cuda")]
    cuda_stream: Option<cust::stream::Stream>,
}

impl<'a> Framework<'a> {
    pub fn new(comm: &'a Communicator) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if comm.placement().backend == gin_rt::Backend::Cuda {
            use cust::{stream::StreamFlags, sys};
            // A real framework has its context before it connects, and the rank then takes that GPU.
            let mut context = std::ptr::null_mut();
            // SAFETY: the stream is live, `context` is valid to write to, and it then holds that stream's context.
            let codes = unsafe {
                let code = sys::cuStreamGetCtx(comm.stream().as_raw().cast(), &mut context);
                [code, sys::cuCtxSetCurrent(context)]
            };
            assert_eq!(codes, [sys::CUresult::CUDA_SUCCESS; 2]);
            let own = cust::stream::Stream::new(StreamFlags::DEFAULT, None).expect("a stream");
            // SAFETY: the order of the fields makes the stream outlive the handle.
            let stream = unsafe { comm.stream_from_raw(own.as_inner().cast()) }?;
            return Ok(Self { comm, stream, cuda_stream: Some(own) });
        }
        Ok(Self {
            comm,
            stream: comm.new_stream()?,
            #[cfg(feature = "cuda")]
            cuda_stream: None,
        })
    }

    /// A tensor of zeros.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.tensor(&vec![T::zeroed(); len])
    }

    /// Allocates a tensor that holds `values`, and lends it to gin-rt as a buffer.
    pub fn tensor<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        // Memory must be aligned to 16 bytes, as these words are.
        let (start, owner) = self.allocate(size_of_val(values).div_ceil(size_of::<u128>()));
        // SAFETY: the owner keeps the memory, which nothing else refers to.
        let buffer = unsafe {
            self.comm.buffer_from_raw(Memory::Device, start.cast(), values.len(), owner)
        }?;
        buffer.write(0, values)?;
        Ok(buffer)
    }

    /// Allocates 16-byte words on the rank's device. Returns their address, and an owner that frees them
    /// when it is dropped.
    fn allocate(&self, words: usize) -> (*mut u128, Box<dyn Send + Sync>) {
        #[cfg(feature = "cuda")]
        if self.cuda_stream.is_some() {
            // SAFETY: `tensor` fills it before anything reads it.
            let memory = unsafe { cust::memory::DeviceBuffer::<u128>::uninitialized(words) };
            let memory = memory.expect("GPU memory");
            return (memory.as_device_ptr().as_mut_ptr(), Box::new(memory));
        }
        let mut memory = vec![0; words];
        (memory.as_mut_ptr(), Box::new(memory))
    }
}
