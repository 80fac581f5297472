//! Compiles the suite's kernels the way a user's project does.

fn main() {
    gin_build::compile("gin-test-kernels");
    gin_build::compile("gin-handle-kernels");
    gin_build::compile("gin-plain-kernel");
}
