//! The application on a GPU, which loads, launches and captures its kernels through `cust`.

use super::{Application, KernelCall, STREAMS};
use crate::rank::Rank;
use cust::module::Module;
use cust::stream::{Stream, StreamFlags};
use cust::sys;
use gin_handle_kernels::*;
use gin_rt::device::Kernel;
use std::ptr::null_mut;

/// Its own modules and streams, in the primary context of the rank's GPU.
pub struct CudaApplication {
    kernels: Module,
    plain_kernels: Module,
    streams: Vec<Stream>,
    graph: sys::CUgraphExec,
}

#[track_caller]
fn check(result: sys::CUresult) {
    assert_eq!(result, sys::CUresult::CUDA_SUCCESS);
}

impl CudaApplication {
    pub fn new(rank: &Rank) -> Self {
        let mut context = null_mut();
        // SAFETY: a live stream, and room for its context.
        unsafe {
            check(sys::cuStreamGetCtx(rank.stream().as_raw().cast(), &mut context));
            check(sys::cuCtxSetCurrent(context));
        }
        let new_stream = |_| Stream::new(StreamFlags::NON_BLOCKING, None).unwrap();
        let application = Self {
            kernels: Module::from_ptx(crate::HANDLE_KERNELS.ptx(), &[]).unwrap(),
            plain_kernels: Module::from_ptx(crate::PLAIN_KERNEL.ptx(), &[]).unwrap(),
            streams: (0..STREAMS).map(new_stream).collect(),
            graph: null_mut(),
        };
        // Ranks may be threads. Loaded lazily, one rank's kernel would wait for another's that waits for it.
        for entry in [
            pass_round::ENTRY,
            send_signal::ENTRY,
            wait_for_total::ENTRY,
            wait_for_sender::ENTRY,
            store_later::ENTRY,
            rotate_blocks::ENTRY,
            put_and_quiet::ENTRY,
            "extern_shift",
        ] {
            application.function(entry);
        }
        application
    }

    fn function(&self, entry: &str) -> cust::function::Function<'_> {
        let function = self.kernels.get_function(entry);
        function.or_else(|_| self.plain_kernels.get_function(entry)).expect(entry)
    }
}

impl Application for CudaApplication {
    fn launch(&self, stream: usize, call: &KernelCall) {
        let function = self.function(call.entry);
        let stream = &self.streams[stream];
        let mut addresses = call.arguments.addresses();
        let [x, y, z] = call.threads;
        // SAFETY: these are the entry's parameters, and the handle keeps what they point to.
        unsafe {
            if call.is_cooperative {
                check(sys::cuLaunchCooperativeKernel(
                    function.to_raw(),
                    call.blocks,
                    1,
                    1,
                    x,
                    y,
                    z,
                    0,
                    stream.as_inner(),
                    addresses.as_mut_ptr(),
                ));
            } else {
                stream.launch(&function, call.blocks, (x, y, z), 0, &addresses).unwrap();
            }
        }
    }

    fn capture(&mut self, calls: &[&KernelCall]) {
        let stream = self.streams[0].as_inner();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: a live stream.
        check(unsafe { sys::cuStreamBeginCapture_v2(stream, mode) });
        for call in calls {
            self.launch(0, call);
        }
        let mut graph = null_mut();
        // SAFETY: a live stream, and room for the handles. An instance does not need its graph.
        unsafe {
            check(sys::cuStreamEndCapture(stream, &mut graph));
            check(sys::cuGraphInstantiate_v2(&mut self.graph, graph, null_mut(), null_mut(), 0));
            check(sys::cuGraphDestroy(graph));
            // Without this, a first replay sometimes starts only after that of a rank in another thread.
            check(sys::cuGraphUpload(self.graph, stream));
        }
        self.streams[0].synchronize().unwrap();
    }

    fn replay(&self, stream: usize) {
        // SAFETY: a live graph and stream.
        check(unsafe { sys::cuGraphLaunch(self.graph, self.streams[stream].as_inner()) });
    }

    fn synchronize(&self) -> gin_rt::Result<()> {
        for stream in &self.streams {
            stream.synchronize().unwrap();
        }
        Ok(())
    }
}

impl Drop for CudaApplication {
    fn drop(&mut self) {
        if !self.graph.is_null() {
            // SAFETY: a live graph, which the driver keeps until its replays have ended.
            unsafe { sys::cuGraphExecDestroy(self.graph) };
        }
    }
}
