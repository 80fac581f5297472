//! libibverbs, loaded at run time into one table of functions.
//!
//! Nothing links against the library, so a program with the `verbs` feature starts on a machine that
//! lacks it. libibverbs loads the provider for each NIC by itself.

use super::sys::*;
use crate::error::SetupError;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{LazyLock, OnceLock};

/// The name under which rdma-core installs the library. Its ABI has not changed within this name.
const FILE_NAME: &str = "libibverbs.so.1";
/// The release that added the newest function in the table, `ibv_reg_dmabuf_mr`.
const OLDEST_RDMA_CORE: u32 = 34;

static SYSTEM: LazyLock<Result<Library, SetupError>> = LazyLock::new(|| Library::open(FILE_NAME));
static REPLACEMENT: OnceLock<Library> = OnceLock::new();

/// Declares the table and its loader from one list of C prototypes.
macro_rules! library {
    ($(fn $name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        /// The functions of libibverbs that gin-rt calls.
        #[derive(Clone)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $output)?,)*
            /// If set, this is called in place of the provider's function in `ibv_context_ops`.
            pub post_send: Option<PostSend>,
            /// If set, this is called in place of the provider's function in `ibv_context_ops`.
            pub poll_cq: Option<PollCq>,
        }

        impl Library {
            /// Looks up every function. Where a symbol has several versions, `dlsym` gives the
            /// default one, as linking would.
            ///
            /// # Safety
            /// Any symbols of these names in `file` are those of libibverbs, and `file` stays loaded
            /// while the table is in use.
            unsafe fn resolve(file: &libloading::Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the field's type is the function's prototype in `verbs.h`.
                    $($name: *unsafe { file.get(stringify!($name).as_bytes()) }?,)*
                    post_send: None,
                    poll_cq: None,
                })
            }
        }
    };
}

library! {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;

    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;

    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);

    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;

    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, u32);

    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
}

impl Library {
    /// Returns the table that NICs are opened with. The first call loads the library.
    pub fn get() -> Result<&'static Self, SetupError> {
        REPLACEMENT.get().map_or_else(Self::system, Ok)
    }

    /// Returns the library's own functions, whatever has been replaced.
    pub fn system() -> Result<&'static Self, SetupError> {
        SYSTEM.as_ref().map_err(SetupError::clone)
    }

    /// Lets a test or a benchmark put its own functions in the table, to watch the calls or to inject
    /// faults. They apply to the NICs that are opened afterwards, and can forward to [`Self::system`].
    ///
    /// Only the first call in a process has an effect.
    ///
    /// # Safety
    /// Each new function keeps the contract of the verb that it replaces.
    pub unsafe fn replace_entries(replace: impl FnOnce(&mut Self)) -> Result<(), SetupError> {
        let mut table = Self::system()?.clone();
        replace(&mut table);
        REPLACEMENT.get_or_init(|| table);
        Ok(())
    }

    fn open(file_name: &str) -> Result<Self, SetupError> {
        // SAFETY: the initialisers of libibverbs have no preconditions.
        let file = unsafe { libloading::Library::new(file_name) }.map_err(|why| {
            SetupError(format!("libibverbs, which is part of rdma-core, cannot be loaded: {why}"))
        })?;
        // SAFETY: the file is libibverbs, and it is never unloaded once the table exists.
        let table = unsafe { Self::resolve(&file) }.map_err(|why| {
            SetupError(format!(
                "libibverbs is older than that of rdma-core {OLDEST_RDMA_CORE}: {why}"
            ))
        })?;
        std::mem::forget(file);
        Ok(table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_of(file_name: &str) -> String {
        Library::open(file_name).err().expect("it is not libibverbs").0
    }

    #[test]
    fn a_missing_library_is_named_with_its_package() {
        let error = error_of("libibverbs-absent.so.1");
        assert!(error.contains("libibverbs-absent.so.1") && error.contains("rdma-core"), "{error}");
    }

    #[test]
    fn a_library_that_lacks_a_function_is_refused_with_the_function_and_the_release() {
        let error = error_of("libm.so.6");
        assert!(error.contains("ibv_get_device_list") && error.contains("rdma-core 34"), "{error}");
    }
}
