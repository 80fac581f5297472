//! The kernels that are loaded on one GPU.

use crate::driver::{Context, call};
use crate::sys;
use gin_base::backend::Entry;
use gin_base::error::{Result, fail};
use gin_base::kernels::Kernels;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{CStr, CString, c_void};
use std::sync::{Mutex, PoisonError};

/// The driver cannot size the stack behind an indirect call. `debug_print!` makes those, and
/// overflows the default stack when it formats a float.
const INDIRECT_CALL_STACK: usize = 4096;
/// The first driver with `CU_JIT_SPLIT_COMPILE`, and the most threads that it is given.
const SPLIT_COMPILE_DRIVER: i32 = 13_000;
const MOST_JIT_THREADS: usize = 8;

/// A kernel that is ready to launch, and the largest block that it can have.
#[derive(Clone, Copy)]
pub struct Function {
    pub raw: sys::CUfunction,
    pub max_threads: usize,
    pub max_shared_bytes: usize,
    /// Whether its first instructions wait for the stream's previous kernel, as those of a `#[kernel]`
    /// for sm_90 do. It can then be a programmatic dependent launch, which takes the host and the GPU
    /// a few tenths of a microsecond less.
    awaits_previous_kernel: bool,
}

impl Function {
    /// The same kernel, which is a programmatic dependent only if `may_start_early`.
    pub fn starting_early(self, may_start_early: bool) -> Self {
        Self { awaits_previous_kernel: self.awaits_previous_kernel && may_start_early, ..self }
    }

    /// Queues the kernel, with `shared_bytes` of dynamic shared memory.
    ///
    /// # Safety
    /// The stream is live, and its context is current. `parameters` has the address of each of the
    /// kernel's parameters, and what those point to lives until the kernel has ended.
    pub unsafe fn launch(
        &self,
        stream: sys::CUstream,
        [blocks, threads]: [[u32; 3]; 2],
        shared_bytes: u32,
        parameters: &[*const c_void],
    ) -> Result<()> {
        let id = sys::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut dependent_launch = sys::CUlaunchAttribute { id, pad: 0, value: [0; 16] };
        dependent_launch.value[0] = 1;
        let config = sys::CUlaunchConfig {
            gridDim: blocks,
            blockDim: threads,
            sharedMemBytes: shared_bytes,
            hStream: stream,
            attrs: &dependent_launch,
            numAttrs: self.awaits_previous_kernel.into(),
        };
        let parameters = parameters.as_ptr().cast_mut().cast();
        // SAFETY: the caller's contract. The driver copies the parameters before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, self.raw, parameters, std::ptr::null_mut())) }
    }
}

/// A loaded entry, and what is known of its parameters.
struct LoadedEntry {
    function: Function,
    /// The fingerprint of each parameter's type, as the PTX gives it.
    fingerprints: Vec<u64>,
}

/// The PTX modules that are loaded on one GPU. They are never unloaded, since that would wait for every
/// running kernel.
pub struct Modules {
    context: Context,
    driver_version: i32,
    runs_sm90: bool,
    /// The most shared memory that the GPU gives a block.
    shared_bytes: i32,
    loaded: Mutex<Loaded>,
}

/// The texts that have been loaded so far, and their kernels.
#[derive(Default)]
struct Loaded {
    /// The address of each text that gin-build made.
    texts: HashSet<usize>,
    /// The texts that were built elsewhere, by name.
    foreign_texts: HashMap<&'static str, &'static str>,
    /// The kernels by symbol. Each foreign text has a namespace of its own, and gin-build's share `None`.
    functions: HashMap<Option<&'static str>, HashMap<String, LoadedEntry>>,
    /// The entries that have been looked up and checked, by `identity_of`. It saves a launch from hashing
    /// the kernel's name.
    checked: BTreeMap<[usize; 6], Function>,
}

/// The addresses and lengths of an entry's static data. Entries that agree in these are the same.
fn identity_of(Entry { symbol, foreign, param_types, .. }: Entry) -> [usize; 6] {
    let [text, text_len] = foreign.map_or([0; 2], |name| [name.as_ptr().addr(), name.len()]);
    let [types, types_len] =
        param_types.map_or([0; 2], |types| [types.as_ptr().addr(), types.len()]);
    [symbol.as_ptr().addr(), symbol.len(), text, text_len, types, types_len]
}

impl Modules {
    pub fn new(context: Context, driver_version: i32, runs_sm90: bool, shared_bytes: i32) -> Self {
        Self { context, driver_version, runs_sm90, shared_bytes, loaded: Mutex::default() }
    }

    /// Loads every entry now, since a lazy load at its first launch would wait for running kernels.
    pub fn load(&self, kernels: &Kernels) -> Result<()> {
        let [portable, sm90] = kernels.texts();
        let text = if self.runs_sm90 { sm90 } else { portable };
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
            let module = load_module(text, self.driver_version >= SPLIT_COMPILE_DRIVER)?;
            let spare_stack = if text.contains(".callprototype") { INDIRECT_CALL_STACK } else { 0 };
            let functions =
                loaded.functions.entry(kernels.is_foreign().then_some(kernels.name())).or_default();
            let mut all_fingerprints = gin_base::ptx::fingerprints(text);
            // It is the text that counts, since even this GPU may have been given the one for sm_70.
            let awaits_previous_kernel =
                !kernels.is_foreign() && text.contains("griddepcontrol.wait");
            for (symbol, _) in gin_base::ptx::entries(text) {
                let function = self.prepare(module, &symbol, spare_stack)?;
                let function = Function { awaits_previous_kernel, ..function };
                let fingerprints = all_fingerprints.remove(&*symbol).unwrap_or_default();
                functions.insert(symbol, LoadedEntry { function, fingerprints });
            }
            Ok(())
        });
        done.map_err(|error| {
            error.during(format_args!("loading the kernels of `{}`", kernels.name()))
        })?;
        loaded.checked.clear(); // The new text may have replaced an entry of the same name.
        if kernels.is_foreign() {
            loaded.foreign_texts.insert(kernels.name(), text);
        } else {
            loaded.texts.insert(text.as_ptr().addr());
        }
        Ok(())
    }

    /// Looks a kernel up, and lets it have all the shared memory and stack that it may need.
    fn prepare(&self, module: sys::CUmodule, symbol: &str, spare_stack: usize) -> Result<Function> {
        let symbol = CString::new(symbol).unwrap_or_default();
        let mut raw = Default::default();
        let mut stack = 0;
        // SAFETY: a loaded module, a terminated name, and room for the handle.
        unsafe { call!(cuModuleGetFunction(&mut raw, module, symbol.as_ptr())) }?;
        let ask = |attribute| {
            let mut value = 0;
            // SAFETY: a loaded function, and room for the answer.
            unsafe { call!(cuFuncGetAttribute(&mut value, attribute, raw)) }.map(|()| value)
        };
        let shared = self.shared_bytes - ask(sys::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let local = ask(sys::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as usize + spare_stack;
        // SAFETY: a loaded function, and room for the answer.
        unsafe {
            call!(cuFuncSetAttribute(
                raw,
                sys::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared
            ))?;
            // Left to the first launch, growing the stacks would wait for running kernels too.
            call!(cuCtxGetLimit(&mut stack, sys::CU_LIMIT_STACK_SIZE))?;
            if local > stack {
                call!(cuCtxSetLimit(sys::CU_LIMIT_STACK_SIZE, local))?;
            }
        }
        let max_threads = ask(sys::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as usize;
        Ok(Function {
            raw,
            max_threads,
            max_shared_bytes: shared as usize,
            awaits_previous_kernel: false,
        })
    }

    /// Fails if the entry is not loaded, or if its PTX has other types of parameters than the host.
    pub fn function(&self, entry: Entry) -> Result<Function> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&function) = loaded.checked.get(&identity_of(entry)) {
            return Ok(function);
        }
        let functions = loaded.functions.get(&entry.foreign);
        let Some(found) = functions.and_then(|functions| functions.get(entry.symbol)) else {
            fail!(
                LaunchRefused,
                "its PTX is not loaded; pass its `Kernels`, such as its crate's `include_kernels!`, to `Config::kernels`"
            );
        };
        if let Some(types) = entry.param_types {
            gin_base::ptx::check_parameters(types, &found.fingerprints)?;
        }
        let function = found.function;
        loaded.checked.insert(identity_of(entry), function);
        Ok(function)
    }
}

/// With `splits_compilation`, the driver compiles the module's kernels on several threads.
fn load_module(text: &str, splits_compilation: bool) -> Result<sys::CUmodule> {
    let Ok(text) = CString::new(text) else { fail!(InvalidInput, "the PTX holds a zero byte") };
    let mut module = Default::default();
    let mut log = vec![0u8; 4096];
    let mut options = [
        sys::CU_JIT_ERROR_LOG_BUFFER,
        sys::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        sys::CU_JIT_SPLIT_COMPILE,
    ];
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_JIT_THREADS));
    let mut values =
        [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void, threads as *mut c_void];
    let option_count = if splits_compilation { 3 } else { 2 };
    // SAFETY: terminated text, that many options with their values, and room for the handle.
    let loaded = unsafe {
        call!(cuModuleLoadDataEx(
            &mut module,
            text.as_ptr().cast(),
            option_count,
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stand_in;

    /// Any other kernel would run beside the stream's previous one, and read what that has yet to write.
    #[test]
    fn only_a_kernel_that_waits_for_the_previous_one_is_a_dependent_launch() {
        let sm70 = ".entry step() { ret; }";
        let sm90 = ".entry step() { griddepcontrol.wait; ret; }";
        // SAFETY: the stand-in launches nothing.
        let kernels = unsafe { Kernels::new("steps", sm70, sm90) };
        let entry = Entry { name: "step", symbol: "step", foreign: None, param_types: Some(&[]) };
        let cases = [
            (true, kernels, entry, true),
            (false, kernels, entry, false),
            (true, kernels.portable_only(), entry, false),
            (
                true,
                Kernels::from_ptx("other", sm90),
                Entry { foreign: Some("other"), param_types: None, ..entry },
                false,
            ),
        ];
        for (case, (runs_sm90, kernels, entry, expected)) in cases.into_iter().enumerate() {
            let modules = Modules::new(stand_in::context(0), 0, runs_sm90, 0);
            modules.load(&kernels).unwrap();
            assert_eq!(
                modules.function(entry).unwrap().awaits_previous_kernel,
                expected,
                "case {case}"
            );
        }
    }
}
