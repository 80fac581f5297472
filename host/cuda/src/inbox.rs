//! A GPU's inbox, and the launches of its service kernel.

use crate::gpu::CudaGpu;
use crate::modules::Function;
use crate::stream::Stream;
use gin_base::backend::Entry;
use gin_base::error::Result;
use gin_device::abi::{InboxCursor, InboxRing, InboxView};
use gin_host_kernel::service;
use gin_proxy::Inbox;
use std::sync::{Arc, PoisonError};

impl CudaGpu {
    /// The GPU's inbox. The first call creates it, and needs the host's kernels to be loaded.
    ///
    /// Every communicator calls this as it opens the GPU. All kernels then know the inbox, and its stream
    /// is created before any kernel runs, which that could wait for.
    pub fn inbox(&self) -> Result<Arc<Inbox>> {
        let mut made = self.inbox.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(inbox) = &*made {
            return Ok(inbox.clone());
        }
        let kernel = self.modules.function(Entry {
            name: "serve_inbox",
            symbol: service::ENTRY,
            foreign: None,
            param_types: None,
        })?;
        let stream = Stream::high_priority(self.context)?;
        let ring = self.allocate_pinned(size_of::<InboxRing>() as u64)?;
        let cursor = self.allocate(size_of::<InboxCursor>() as u64, false)?;
        let run = move |view| serve(&stream, kernel, view).map_err(|error| error.to_string());
        Ok(made.insert(Inbox::start(ring, cursor, run)?).clone())
    }
}

/// Runs the service kernel to its end.
fn serve(stream: &Stream, kernel: Function, view: InboxView) -> Result<()> {
    let grid = [[service::BLOCKS, 1, 1], [service::THREADS, 1, 1]];
    let parameters = [(&raw const view).cast()];
    // SAFETY: the entry takes a view, whose inbox lives until its helper thread has returned from here.
    stream
        .finish(|stream| unsafe { kernel.launch(stream, grid, service::SHARED_BYTES, &parameters) })
}
