//! Compiles a crate of gin-rt kernels to PTX, from a build script.
//!
//! ```no_run
//! // In the `main` of build.rs:
//! gin_build::compile("my-kernels");
//! ```
//!
//! The program then embeds the result with `gin_rt::include_kernels!("my-kernels")`. The kernel
//! crate is an ordinary `#![no_std]` library, which the program also depends on.
//!
//! It uses the same compiler as the rest of the build, and needs that toolchain's `rust-src`
//! component but no CUDA toolkit. Unstable flags are enabled for the inner build alone, through
//! `RUSTC_BOOTSTRAP`. Set `GIN_PTX_TARGET_DIR` to share that build between profiles and packages.

mod bounds;
mod cargo;

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

type Result<T> = std::result::Result<T, String>;

/// One target for which PTX is built. The host picks the best that its GPU and driver can run.
struct Variant {
    gpu: &'static str,
    flags: &'static [&'static str],
}

const VARIANTS: [Variant; 2] = [
    Variant { gpu: "sm_70", flags: &["-Ctarget-cpu=sm_70", "-Ctarget-feature=+ptx84"] },
    Variant {
        gpu: "sm_90",
        flags: &["-Ctarget-cpu=sm_90", "-Ctarget-feature=+ptx86", "--cfg=gin_sm90"],
    },
];

/// Compiles the kernel crate named `package`, on which the calling package depends, whether by path,
/// through git or from a registry.
///
/// Unless gin-rt has its `cuda` feature, this compiles nothing and leaves the PTX empty. On failure it
/// reports the cause to Cargo, which fails the build.
pub fn compile(package: &str) {
    if let Err(message) = try_compile(package) {
        for line in message.lines() {
            println!("cargo::error={line}");
        }
    }
}

fn try_compile(package: &str) -> Result<()> {
    require_package_name(package)?;
    let out = PathBuf::from(
        env::var_os("OUT_DIR").ok_or("gin_build::compile must be called from a build script")?,
    );
    println!("cargo::rerun-if-env-changed=GIN_PTX_TARGET_DIR");
    let wanted =
        ["DEP_GIN_RT_CUDA", "CARGO_FEATURE_CUDA"].iter().any(|name| env::var_os(name).is_some());
    if wanted {
        require_rust_src(&cargo::sysroot()?)?;
    }
    let manifest = wanted.then(|| cargo::manifest_of(package)).transpose()?;
    let target =
        env::var_os("GIN_PTX_TARGET_DIR").map_or_else(|| out.join("target"), PathBuf::from);
    let build = |variant: &Variant| {
        let ptx = if let Some(manifest) = &manifest {
            cargo::emit_ptx(package, manifest, &target.join(variant.gpu), variant.flags)?
        } else {
            String::new()
        };
        require_self_contained(package, &ptx)?;
        let path = out.join(format!("{package}.{}.ptx", variant.gpu));
        fs::write(&path, bounds::declare(&ptx))
            .map_err(|why| format!("writing {}: {why}", path.display()))
    };
    thread::scope(|scope| {
        let builds = VARIANTS.each_ref().map(|variant| scope.spawn(move || build(variant)));
        builds
            .into_iter()
            .try_for_each(|build| build.join().unwrap_or(Err("compiling PTX panicked".into())))
    })
}

fn require_package_name(package: &str) -> Result<()> {
    if !package.is_empty() && package.chars().all(|c| c.is_alphanumeric() || "-_".contains(c)) {
        return Ok(());
    }
    Err(format!(
        "gin_build::compile takes the name of the kernels' package, such as \"my-kernels\", and {package:?} is not one"
    ))
}

fn require_rust_src(sysroot: &Path) -> Result<()> {
    let library = sysroot.join("lib/rustlib/src/rust/library");
    if library.join("core/Cargo.toml").exists() {
        return Ok(());
    }
    Err(format!(
        "compiling kernels to PTX needs the source of Rust's `core`, which is not at {}\n\
         Install it with `rustup component add rust-src`, or from your distribution's rust-src package.",
        library.display()
    ))
}

/// Fails if the PTX calls a function that it does not define. Nothing links the PTX, so that would
/// otherwise fail only when a GPU loads it.
fn require_self_contained(package: &str, ptx: &str) -> Result<()> {
    let declared = ptx
        .lines()
        .filter(|line| line.starts_with(".extern .func"))
        .filter_map(|line| line.split_whitespace().last());
    let missing: Vec<_> = declared.filter(|&name| name != "vprintf").collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(format!(
        "the kernels of `{package}` call functions that a GPU does not have: {}\n\
         Comparing slices needs `memcmp`, and 128-bit division needs `__udivti3`: write these as loops.",
        missing.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_not_taken_for_a_package() {
        assert_eq!(require_package_name("my-kernels_2"), Ok(()));
        let message = require_package_name("../kernels").unwrap_err();
        assert!(message.contains("the name of the kernels' package"), "{message}");
    }

    #[test]
    fn a_missing_rust_src_comes_with_its_remedy() {
        let message = require_rust_src(Path::new(env!("CARGO_MANIFEST_DIR"))).unwrap_err();
        assert!(message.contains("rustup component add rust-src"), "{message}");
    }

    #[test]
    fn a_call_that_nothing_defines_is_named() {
        let print = ".extern .func  (.param .b32 func_retval0) vprintf\n(\n";
        assert_eq!(require_self_contained("k", print), Ok(()));
        let message = require_self_contained(
            "k",
            &format!("{print}.extern .func  (.param .b32 r) memcmp\n(\n"),
        )
        .unwrap_err();
        assert!(message.contains("does not have: memcmp\n"), "{message}");
    }
}
