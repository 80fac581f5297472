//! Launch bounds, for which rustc has no attribute. `#[kernel]` puts them in the entry's name.

/// Gives each entry whose name ends in `_max` and a number a `.maxntid` of that many threads.
pub fn declare(ptx: &str) -> String {
    let mut bounded = String::with_capacity(ptx.len());
    let mut pending = None;
    for line in ptx.split_inclusive('\n') {
        if let Some(entry) = line.strip_prefix(".visible .entry ") {
            let name = entry.split('(').next().unwrap_or(entry);
            pending = name.rsplit_once("_max").and_then(|(_, most)| most.parse::<u32>().ok());
        } else if let Some(threads) = pending.take_if(|_| line.starts_with('{')) {
            // Without the second, ptxas may spill to fit more blocks on a multiprocessor.
            bounded += &format!(".maxntid {threads}, 1, 1\n.minnctapersm 1\n");
        }
        bounded += line;
    }
    bounded
}

#[test]
fn only_an_entry_that_asks_gets_a_bound() {
    let entry =
        |name, bound| format!(".visible .entry {name}(\n\t.param .u64 a\n)\n{bound}{{\n\t{{\n}}\n");
    let ptx =
        |bound| [entry("sum_max12_0a0b0c0d", ""), entry("sum_0a0b0c0d_max512", bound)].concat();
    assert_eq!(declare(&ptx("")), ptx(".maxntid 512, 1, 1\n.minnctapersm 1\n"));
}
