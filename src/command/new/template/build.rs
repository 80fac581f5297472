fn main() {
    // Compiles the kernels to PTX, if the `cuda` feature is on.
    gin_build::compile("{{name}}-kernels");
}
