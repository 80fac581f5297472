//! The kernels that are loaded on one GPU.

use super::card::{Card, attribute};
use super::driver::call;
use cust::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};
use gin_base::backend::Entry;
use gin_base::error::{Result, fail};
use gin_base::kernels::Kernels;
use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::PoisonError;

/// The driver cannot size the stack behind an indirect call. `debug_print!` makes those, and
/// overflows the default stack when it formats a float.
const INDIRECT_CALL_STACK: usize = 4096;

#[derive(Clone, Copy)]
pub struct Function {
    pub raw: sys::CUfunction,
    pub max_threads: usize,
    pub max_shared_bytes: usize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Function {}

/// A loaded entry, and what is known of its parameters.
struct LoadedEntry {
    function: Function,
    /// Of its parameters, as the PTX gives them.
    fingerprints: Vec<u64>,
    /// The address of the host's list of types that was last found to match them.
    checked_types: usize,
}

#[derive(Default)]
pub struct Loaded {
    /// The address of each text that gin-build made. Modules are never unloaded.
    texts: HashSet<usize>,
    /// By name.
    foreign_texts: HashMap<&'static str, &'static str>,
    /// By a foreign text's name, if it has one, and then by their own.
    functions: HashMap<Option<&'static str>, HashMap<String, LoadedEntry>>,
}

impl Card {
    /// Loads every entry now, since a lazy load at its first launch would wait for running kernels.
    pub fn load(&self, kernels: &Kernels) -> Result<()> {
        let text = if self.runs_sm90 { kernels.texts()[1] } else { kernels.texts()[0] };
        if text.is_empty() && !kernels.is_foreign() {
            fail!(
                LaunchRefused,
                "`{}` has no PTX: the crate whose build.rs compiles it must depend on gin-rt directly",
                kernels.name()
            );
        }
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        match loaded.foreign_texts.get(kernels.name()).filter(|_| kernels.is_foreign()) {
            Some(&known) if known != text => {
                fail!(InvalidInput, "two different PTX texts are named `{}`", kernels.name())
            }
            Some(_) => return Ok(()),
            None if !kernels.is_foreign() && loaded.texts.contains(&text.as_ptr().addr()) => {
                return Ok(());
            }
            None => {}
        }
        let done = self.context.with(|| {
            let module = load_module(text)?;
            let spare_stack = if text.contains(".callprototype") { INDIRECT_CALL_STACK } else { 0 };
            let functions =
                loaded.functions.entry(kernels.is_foreign().then_some(kernels.name())).or_default();
            let mut all_fingerprints = gin_base::ptx::fingerprints(text);
            for (symbol, _) in gin_base::ptx::entries(text) {
                let function = self.prepare(module, &symbol, spare_stack)?;
                let fingerprints = all_fingerprints.remove(&*symbol).unwrap_or_default();
                functions.insert(symbol, LoadedEntry { function, fingerprints, checked_types: 0 });
            }
            Ok(())
        });
        done.map_err(|error| {
            error.during(format_args!("loading the kernels of `{}`", kernels.name()))
        })?;
        if kernels.is_foreign() {
            loaded.foreign_texts.insert(kernels.name(), text);
        } else {
            loaded.texts.insert(text.as_ptr().addr());
        }
        Ok(())
    }

    fn prepare(&self, module: sys::CUmodule, symbol: &str, spare_stack: usize) -> Result<Function> {
        let symbol = CString::new(symbol).unwrap_or_default();
        let mut raw = ptr::null_mut();
        let mut stack = 0;
        // SAFETY: a loaded module, a terminated name, and room for the handle.
        unsafe { call!(sys::cuModuleGetFunction(&mut raw, module, symbol.as_ptr())) }?;
        let ask = |attribute| {
            let mut value = 0;
            // SAFETY: a loaded function, and room for the answer.
            unsafe { call!(sys::cuFuncGetAttribute(&mut value, attribute, raw)) }.map(|()| value)
        };
        let shared = attribute(
            self.device,
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )? - ask(FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let local =
            ask(FunctionAttribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as usize + spare_stack;
        // SAFETY: a loaded function, and room for the answer.
        unsafe {
            call!(sys::cuFuncSetAttribute(
                raw,
                FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared
            ))?;
            // Left to the first launch, growing the stacks would wait for running kernels too.
            call!(sys::cuCtxGetLimit(&mut stack, sys::CUlimit::CU_LIMIT_STACK_SIZE))?;
            if local > stack {
                call!(sys::cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, local))?;
            }
        }
        let max_threads = ask(FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as usize;
        Ok(Function { raw, max_threads, max_shared_bytes: shared as usize })
    }

    /// Fails if the entry is not loaded, or if its PTX has other types of parameters than the host.
    pub fn function(&self, entry: Entry) -> Result<Function> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let functions = loaded.functions.get_mut(&entry.foreign);
        let Some(found) = functions.and_then(|functions| functions.get_mut(entry.symbol)) else {
            fail!(
                LaunchRefused,
                "its PTX is not loaded; pass its `Kernels`, such as its crate's `include_kernels!`, to `Config::kernels`"
            );
        };
        if let Some(types) = entry.param_types
            && types.as_ptr().addr() != found.checked_types
        {
            gin_base::ptx::check_parameters(types, &found.fingerprints)?;
            found.checked_types = types.as_ptr().addr();
        }
        Ok(found.function)
    }
}

fn load_module(text: &str) -> Result<sys::CUmodule> {
    let Ok(text) = CString::new(text) else { fail!(InvalidInput, "the PTX holds a zero byte") };
    let mut module = ptr::null_mut();
    let mut log = vec![0u8; 4096];
    let mut options = [
        sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ];
    let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
    // SAFETY: terminated text, two options with their values, and room for the handle.
    let loaded = unsafe {
        call!(sys::cuModuleLoadDataEx(
            &mut module,
            text.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))
    };
    match loaded {
        Ok(()) => Ok(module),
        Err(error) => fail!(
            Device,
            "{error} {}",
            CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy()
        ),
    }
}
