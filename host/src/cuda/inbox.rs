//! A GPU's inbox, and the launches of its service kernel.

use super::card::Card;
use super::driver::{Stream, call};
use super::modules::Function;
use cust::sys;
use gin_base::backend::Entry;
use gin_base::error::Result;
use gin_device::abi::{InboxCursor, InboxRing, InboxView};
use gin_host_kernel::service;
use gin_proxy::{Allocation, Inbox};
use std::sync::{Arc, PoisonError};

impl Card {
    /// The first call makes it, and needs the host's kernels to be loaded. Every communicator asks as it
    /// opens the GPU, so that all kernels know the inbox, and since making a stream can wait for a kernel.
    pub fn inbox(&self) -> Result<Arc<Inbox>> {
        let mut made = self.inbox.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(inbox) = &*made {
            return Ok(inbox.clone());
        }
        let kernel = self.function(Entry {
            name: "serve_inbox",
            symbol: service::ENTRY,
            foreign: None,
            param_types: None,
        })?;
        let stream = Stream::new(self.context, true)?;
        let ring = Allocation::private(size_of::<InboxRing>() as u64, Some(self))?;
        let cursor = self.allocate(size_of::<InboxCursor>() as u64, false)?;
        let run = move |view| serve(&stream, kernel, view).map_err(|error| error.to_string());
        Ok(made.insert(Inbox::start(ring, cursor, run)?).clone())
    }
}

/// Runs the service kernel to its end.
fn serve(stream: &Stream, kernel: Function, mut view: InboxView) -> Result<()> {
    let mut parameters = [(&raw mut view).cast()];
    // SAFETY: the entry takes a view, whose inbox lives until its helper thread has returned from here.
    stream.finish(|stream| unsafe {
        call!(sys::cuLaunchKernel(
            kernel.raw,
            service::BLOCKS,
            1,
            1,
            service::THREADS,
            1,
            1,
            service::SHARED_BYTES,
            stream,
            parameters.as_mut_ptr(),
            std::ptr::null_mut()
        ))
    })
}
