//! Compiles the kernels of the `gin` command, and tells dependents whether PTX is needed.

fn main() {
    if std::env::var_os("CARGO_FEATURE_CUDA").is_some() {
        // Dependents' build scripts see this as DEP_GIN_RT_CUDA.
        println!("cargo::metadata=cuda=1");
    }
    gin_build::compile("gin-kernels");
}
