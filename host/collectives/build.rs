//! Compiles the collectives' kernels.

fn main() {
    // A crate for each family, so that a program has the driver compile only those that it uses.
    for package in ["gin-moe-kernels", "gin-region-kernels", "gin-standard-kernels"] {
        gin_build::compile(package);
    }
}
