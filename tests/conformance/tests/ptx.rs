//! The emitted PTX. `tests/run ptx` runs these, with `ptxas` on the path.

use std::process::Command;

/// The first of `texts` are the suite's own. The others are shipped, or are examples.
const SUITE_TEXTS: usize = 2;

/// Each PTX text, with the GPU to assemble it for.
fn texts() -> impl Iterator<Item = (&'static str, &'static str)> {
    // ptxas 13 no longer knows sm_70 hardware, but reads its PTX.
    [&gin_conformance::KERNELS, &gin_rt::SHIPPED_KERNELS, &gin_examples::KERNELS]
        .into_iter()
        .chain(gin_rt::collectives::KERNELS)
        .chain([&gin_conformance::PLAIN_KERNEL, &gin_conformance::HANDLE_KERNELS])
        .flat_map(|kernels| ["sm_75", "sm_90"].into_iter().zip(kernels.texts()))
}

#[test]
#[ignore = "needs ptxas: tests/run ptx"]
fn it_assembles_and_no_shipped_kernel_spills() {
    let assemble = |index: usize, gpu: &str, ptx: &str| {
        let path = format!("{}/{index}.ptx", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(&path, ptx).unwrap();
        // The suite's kernels need only assemble, and optimising them takes minutes.
        let effort = if index >= SUITE_TEXTS { "--opt-level=3" } else { "--Ofast-compile=max" };
        let output = Command::new("ptxas")
            .args(["-v", effort, "-arch", gpu, "-o", "/dev/null", &path])
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && report.contains("Compiling entry"), "{report}");
        let spills = report
            .lines()
            .any(|line| line.contains("spill stores") && !line.contains(" 0 bytes spill stores"));
        assert!(index < SUITE_TEXTS || !spills, "{report}");
    };
    std::thread::scope(|scope| {
        for (index, (gpu, ptx)) in texts().enumerate() {
            scope.spawn(move || assemble(index, gpu, ptx));
        }
    });
}

#[test]
fn atomics_have_scopes_and_nothing_traps_or_needs_aligned_barriers() {
    for (_, ptx) in texts() {
        let first_words =
            ptx.split([';', '{', '\n']).filter_map(|statement| statement.split_whitespace().next());
        let mut instructions: Vec<_> = first_words.filter(|&word| word != "//").collect();
        // The compiler marks the place after a thread's exit as unreachable.
        instructions.dedup_by(|next, previous| (*previous, *next) == ("exit", "trap"));
        for instruction in &instructions {
            let ordered = ["atom.", "red.", "fence.", "ld.relaxed", "ld.acquire", "st.relaxed"]
                .iter()
                .any(|kind| instruction.starts_with(kind));
            assert!(
                !ordered
                    || [".cta", ".gpu", ".sys"].iter().any(|scope| instruction.contains(scope)),
                "{instruction}"
            );
            assert!(
                !["trap", "bar.sync", "bar.red", "membar", "ld.volatile"]
                    .iter()
                    .any(|kind| instruction.starts_with(kind)),
                "{instruction}"
            );
        }
        assert!(
            instructions.contains(&"st.relaxed.sys.global.b128")
                && instructions.contains(&"atom.relaxed.gpu.global.add.u64")
        );
    }
}

#[test]
fn an_entry_without_the_attribute_has_the_parameters_that_the_host_passes() {
    gin_conformance::plain_shift().unwrap();
}

#[test]
fn the_fingerprints_of_parameters_match_unless_a_type_differs_between_the_builds() {
    use gin_test_kernels::{faults, script, teams};
    let kernels = gin_conformance::KERNELS;
    kernels.check_parameters::<script::script>().unwrap();
    kernels.check_parameters::<teams::barriers_at_once>().unwrap();
    kernels.check_parameters::<faults::greet_everyone>().unwrap();
    let refused = kernels.check_parameters::<faults::store_a_real>().unwrap_err().to_string();
    assert!(refused.contains("parameter 2") && refused.contains("Buffer<u32>"), "{refused}");
}
