//! The part of the CUDA driver API that gin-rt uses: its types, its constants, and one table of functions.
//!
//! The table is filled from `libcuda.so.1` at run time, so building needs no CUDA toolkit and a program
//! starts on a machine with no driver. C enums are plain integers here, since a newer driver may return
//! values that a Rust enum would lack.

#![allow(non_camel_case_types, non_snake_case, reason = "the names are those of cuda.h")]

use libloading::Library;
use std::ffi::{c_char, c_int, c_uint, c_void};

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUmemGenericAllocationHandle = u64;
pub type CUmemFabricHandle = [u64; 8];
pub type CUhostFn = unsafe extern "C" fn(*mut c_void);

macro_rules! handles {
    ($($name:ident)*) => {$(
        /// An opaque handle of the driver's. The default is null.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $name(pub *mut c_void);

        impl Default for $name {
            fn default() -> Self {
                Self(std::ptr::null_mut())
            }
        }

        // SAFETY: a handle is never dereferenced, and the driver takes it from any thread.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}
    )*};
}

handles!(CUcontext CUevent CUfunction CUgraph CUgraphExec CUgraphNode CUmodule CUstream CUuserObject);

/// A GPU's universally unique identifier.
#[repr(C)]
pub struct CUuuid(pub [u8; 16]);

/// What `cuIpcOpenMemHandle` takes to map another process's allocation.
#[repr(C)]
pub struct CUipcMemHandle(pub [u8; 64]);

/// The arguments of a two-dimensional copy.
#[derive(Default)]
#[repr(C)]
pub struct CUDA_MEMCPY2D {
    pub srcXInBytes: usize,
    pub srcY: usize,
    pub srcMemoryType: c_uint,
    pub srcHost: usize,
    pub srcDevice: CUdeviceptr,
    pub srcArray: usize,
    pub srcPitch: usize,
    pub dstXInBytes: usize,
    pub dstY: usize,
    pub dstMemoryType: c_uint,
    pub dstHost: usize,
    pub dstDevice: CUdeviceptr,
    pub dstArray: usize,
    pub dstPitch: usize,
    pub WidthInBytes: usize,
    pub Height: usize,
}

/// A GPU or a NUMA node of the host.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CUmemLocation {
    pub type_: c_uint,
    pub id: c_int,
}

/// The properties of physical memory that `cuMemCreate` is to allocate.
#[derive(Default)]
#[repr(C)]
pub struct CUmemAllocationProp {
    pub type_: c_uint,
    pub requestedHandleTypes: c_uint,
    pub location: CUmemLocation,
    pub win32HandleMetaData: usize,
    pub compressionType: u8,
    pub gpuDirectRDMACapable: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

/// One location's right to access a mapping.
#[repr(C)]
pub struct CUmemAccessDesc {
    pub location: CUmemLocation,
    pub flags: c_uint,
}

/// The shape, stream and attributes of a launch.
#[repr(C)]
pub struct CUlaunchConfig {
    pub gridDim: [c_uint; 3],
    pub blockDim: [c_uint; 3],
    pub sharedMemBytes: c_uint,
    pub hStream: CUstream,
    pub attrs: *const CUlaunchAttribute,
    pub numAttrs: c_uint,
}

/// One attribute of a launch. A flag is the first word of `value`.
#[repr(C, align(8))]
pub struct CUlaunchAttribute {
    pub id: c_uint,
    pub pad: c_uint,
    pub value: [c_int; 16],
}

pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_uint = 1;
pub const CU_MEM_HANDLE_TYPE_FABRIC: c_uint = 8;
pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
/// From CUDA 13.0, and so not in the headers that the tests compare with.
pub const CU_JIT_SPLIT_COMPILE: c_uint = 34;

macro_rules! enumerators {
    ($($c_enum:ident { $($name:ident = $value:literal;)* })*) => {
        $($(pub const $name: c_uint = $value;)*)*

        #[test]
        fn the_enumerators_are_those_of_the_headers() {
            $($(assert_eq!($name, cudarc::driver::sys::$c_enum::$name as c_uint, stringify!($name));)*)*
        }
    };
}

enumerators! {
    cudaError_enum {
        CUDA_ERROR_NOT_READY = 600;
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704;
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901;
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900;
        CUDA_ERROR_STUB_LIBRARY = 34;
    }
    CUdevice_attribute_enum {
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75;
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110;
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118;
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103;
        CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID = 134;
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97;
        CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115;
        CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133;
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16;
        CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED = 102;
    }
    CUdevice_P2PAttribute_enum {
        CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED = 2;
        CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED = 3;
    }
    CUevent_flags_enum {
        CU_EVENT_DISABLE_TIMING = 2;
    }
    CUfunction_attribute_enum {
        CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES = 3;
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0;
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1;
    }
    CUGPUDirectRDMAWritesOrdering_enum {
        CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100;
    }
    CUipcMem_flags_enum {
        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1;
    }
    CUjit_option_enum {
        CU_JIT_ERROR_LOG_BUFFER = 5;
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6;
    }
    CUlaunchAttributeID_enum {
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6;
    }
    CUlimit_enum {
        CU_LIMIT_STACK_SIZE = 0;
    }
    CUmemorytype_enum {
        CU_MEMORYTYPE_DEVICE = 2;
        CU_MEMORYTYPE_HOST = 1;
    }
    CUmemAccess_flags_enum {
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3;
    }
    CUmemAllocationType_enum {
        CU_MEM_ALLOCATION_TYPE_PINNED = 1;
    }
    CUmemAllocationGranularity_flags_enum {
        CU_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1;
    }
    CUmemLocationType_enum {
        CU_MEM_LOCATION_TYPE_DEVICE = 1;
        CU_MEM_LOCATION_TYPE_HOST_NUMA = 3;
    }
    CUmemRangeHandleType_enum {
        CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1;
    }
    CUpointer_attribute_enum {
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9;
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3;
        CU_POINTER_ATTRIBUTE_IS_MANAGED = 8;
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2;
        CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12;
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11;
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6;
    }
    CUstreamCaptureMode_enum {
        CU_STREAM_CAPTURE_MODE_RELAXED = 2;
    }
    CUstreamCaptureStatus_enum {
        CU_STREAM_CAPTURE_STATUS_ACTIVE = 1;
        CU_STREAM_CAPTURE_STATUS_NONE = 0;
    }
    CUstreamUpdateCaptureDependencies_flags_enum {
        CU_STREAM_ADD_CAPTURE_DEPENDENCIES = 0;
    }
    CUstream_flags_enum {
        CU_STREAM_NON_BLOCKING = 1;
    }
    CUuserObject_flags_enum {
        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1;
    }
}

macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        /// The driver's entry points.
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($type),*) -> CUresult,)*
        }

        impl Driver {
            /// Looks up every entry point. The error is the name of one that is missing.
            ///
            /// # Safety
            /// `library` is the CUDA driver, and is never unloaded.
            pub unsafe fn of(library: &Library) -> Result<Self, &'static str> {
                Ok(Self {$(
                    // SAFETY: the caller's contract, and the type is that of the declaration in cuda.h.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(|_| stringify!($name))?,
                )*})
            }

            /// A table in which every call fails. A test replaces the entries that it needs.
            #[cfg(test)]
            pub fn unsupported() -> Self {
                $(extern "C" fn $name($(_: $type),*) -> CUresult { cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_SUPPORTED as _ })*
                Self { $($name),* }
            }
        }

        #[test]
        fn the_parameters_have_the_sizes_of_the_headers() {$({
            fn sizes<$($parameter,)* R>(_: unsafe fn($($parameter),*) -> R) -> Vec<usize> {
                vec![$(size_of::<$parameter>()),*]
            }
            let ours: &[usize] = &[$(size_of::<$type>()),*];
            assert_eq!(sizes(cudarc::driver::sys::$name), ours, stringify!($name));
        })*}
    };
}

functions! {
    cuCtxEnablePeerAccess(peer_context: CUcontext, flags: c_uint);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetLimit(value: *mut usize, limit: c_uint);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxSetLimit(limit: c_uint, value: usize);
    cuCtxSynchronize();
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetP2PAttribute(value: *mut c_int, attribute: c_uint, src_device: CUdevice, dst_device: CUdevice);
    cuDeviceGetPCIBusId(pci_bus_id: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDriverGetVersion(driver_version: *mut c_int);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventQuery(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuFuncGetAttribute(value: *mut c_int, attribute: c_uint, function: CUfunction);
    cuFuncSetAttribute(function: CUfunction, attribute: c_uint, value: c_int);
    cuGetErrorName(error: c_uint, text: *mut *const c_char);
    cuGetErrorString(error: c_uint, text: *mut *const c_char);
    cuGraphAddDependencies(graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, num_dependencies: usize);
    cuGraphAddEventRecordNode(
        node: *mut CUgraphNode, graph: CUgraph, dependencies: *const CUgraphNode, num_dependencies: usize,
        event: CUevent
    );
    cuGraphAddEventWaitNode(
        node: *mut CUgraphNode, graph: CUgraph, dependencies: *const CUgraphNode, num_dependencies: usize,
        event: CUevent
    );
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(exec: CUgraphExec);
    cuGraphInstantiateWithFlags(exec: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(exec: CUgraphExec, stream: CUstream);
    cuGraphRemoveDependencies(
        graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, num_dependencies: usize
    );
    cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: c_uint, flags: c_uint);
    cuGraphUpload(exec: CUgraphExec, stream: CUstream);
    cuInit(flags: c_uint);
    cuIpcCloseMemHandle(address: CUdeviceptr);
    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction, kernel_params: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuMemAddressFree(address: CUdeviceptr, size: usize);
    cuMemAddressReserve(address: *mut CUdeviceptr, size: usize, alignment: usize, addr: CUdeviceptr, flags: u64);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemCreate(handle: *mut CUmemGenericAllocationHandle, size: usize, prop: *const CUmemAllocationProp, flags: u64);
    cuMemExportToShareableHandle(
        shareable_handle: *mut c_void, handle: CUmemGenericAllocationHandle, handle_type: c_uint, flags: u64
    );
    cuMemFree_v2(address: CUdeviceptr);
    cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    cuMemGetAddressRange_v2(base: *mut CUdeviceptr, size: *mut usize, address: CUdeviceptr);
    cuMemGetAllocationGranularity(granularity: *mut usize, prop: *const CUmemAllocationProp, option: c_uint);
    cuMemGetAllocationPropertiesFromHandle(prop: *mut CUmemAllocationProp, handle: CUmemGenericAllocationHandle);
    cuMemGetHandleForAddressRange(
        handle: *mut c_void, address: CUdeviceptr, size: usize, handle_type: c_uint, flags: u64
    );
    cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, host: *mut c_void, flags: c_uint);
    cuMemHostRegister_v2(host: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister(host: *mut c_void);
    cuMemImportFromShareableHandle(
        handle: *mut CUmemGenericAllocationHandle, os_handle: *mut c_void, sh_handle_type: c_uint
    );
    cuMemMap(address: CUdeviceptr, size: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: u64);
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    cuMemRetainAllocationHandle(handle: *mut CUmemGenericAllocationHandle, address: *mut c_void);
    cuMemSetAccess(address: CUdeviceptr, size: usize, desc: *const CUmemAccessDesc, count: usize);
    cuMemUnmap(address: CUdeviceptr, size: usize);
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    cuMemcpyAsync(dst: CUdeviceptr, src: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemsetD8Async(dst_device: CUdeviceptr, value: u8, count: usize, stream: CUstream);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleLoadDataEx(
        module: *mut CUmodule, image: *const c_void, num_options: c_uint, options: *mut c_uint,
        option_values: *mut *mut c_void
    );
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        num_blocks: *mut c_int, function: CUfunction, block_size: c_int, shared_bytes: usize
    );
    cuPointerGetAttribute(data: *mut c_void, attribute: c_uint, address: CUdeviceptr);
    cuPointerGetAttributes(
        num_attributes: c_uint, attributes: *mut c_uint, data: *mut *mut c_void, address: CUdeviceptr
    );
    cuPointerSetAttribute(value: *const c_void, attribute: c_uint, address: CUdeviceptr);
    cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuStreamGetCaptureInfo_v2(
        stream: CUstream, capture_status_out: *mut c_uint, id_out: *mut u64, graph_out: *mut CUgraph,
        dependencies_out: *mut *const CUgraphNode, num_dependencies_out: *mut usize
    );
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamIsCapturing(stream: CUstream, capture_status: *mut c_uint);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamUpdateCaptureDependencies(
        stream: CUstream, dependencies: *mut CUgraphNode, num_dependencies: usize, flags: c_uint
    );
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuUserObjectCreate(
        object_out: *mut CUuserObject, address: *mut c_void, destroy: CUhostFn, initial_refcount: c_uint,
        flags: c_uint
    );
    cuUserObjectRelease(object: CUuserObject, count: c_uint);
}

#[test]
fn the_structs_and_flags_are_those_of_the_headers() {
    use cudarc::driver::sys as headers;
    use std::mem::offset_of;
    macro_rules! assert_same_layout {
        ($name:ident $($field:ident)*) => {
            assert_eq!(size_of::<$name>(), size_of::<headers::$name>());
            $(assert_eq!(offset_of!($name, $field), offset_of!(headers::$name, $field));)*
        };
    }
    assert_same_layout!(CUuuid);
    assert_same_layout!(CUDA_MEMCPY2D srcMemoryType srcHost srcPitch dstMemoryType dstDevice dstPitch WidthInBytes Height);
    assert_same_layout!(CUlaunchConfig sharedMemBytes hStream attrs numAttrs);
    assert_same_layout!(CUlaunchAttribute id value);
    assert_same_layout!(CUmemLocation type_ id);
    assert_same_layout!(CUmemAllocationProp type_ requestedHandleTypes location);
    assert_same_layout!(CUmemAccessDesc location flags);
    assert_eq!(
        offset_of!(CUmemAllocationProp, gpuDirectRDMACapable),
        offset_of!(headers::CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)
    );
    let descriptor = headers::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    assert_eq!(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, descriptor.0);
    let fabric = headers::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;
    assert_eq!(CU_MEM_HANDLE_TYPE_FABRIC, fabric.0);
    assert_eq!(size_of::<CUmemFabricHandle>(), size_of::<headers::CUmemFabricHandle>());
    assert_eq!(CU_MEMHOSTREGISTER_PORTABLE, headers::CU_MEMHOSTREGISTER_PORTABLE);
    assert_eq!(CU_MEMHOSTREGISTER_DEVICEMAP, headers::CU_MEMHOSTREGISTER_DEVICEMAP);
}
