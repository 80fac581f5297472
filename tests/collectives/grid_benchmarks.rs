//! `gin bench halo` and `gin bench transpose`, as a user runs them.

use serde_json::{Value, json};
use std::process::{Command, Output};

fn bench(arguments: &str) -> Output {
    let mut gin = Command::new(env!("CARGO_BIN_EXE_gin"));
    gin.args(["bench", "--iters", "2"]).args(arguments.split(' ')).output().unwrap()
}

/// The `label`, the bytes and the bus bandwidth's share of each row. All must be verified.
fn rows(arguments: &str, label: &str) -> Value {
    let output = bench(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let row = |line| {
        let row: Value = serde_json::from_str(line).unwrap();
        let [algorithm, bus] =
            ["algbw_gb_per_s", "busbw_gb_per_s"].map(|it| row[it].as_f64().unwrap());
        assert_eq!(row["wrong"], 0);
        json!([row[label], row["bytes"], (100.0 * bus / algorithm).round() as u64])
    };
    String::from_utf8_lossy(&output.stdout).lines().map(row).collect()
}

#[test]
fn halo_counts_the_halo_and_the_share_that_other_ranks_send() {
    // Of the 152 points round a cube of 4, two planes of 36 are the other rank's.
    let rows = rows("halo --sizes 512 --dtype F64 --fields 2 --ranks-per-node 1", "call");
    assert_eq!(rows, json!([["exchange", 152 * 16, 47], ["start+wait", 152 * 16, 47]]));
}

#[test]
fn transpose_has_a_row_for_each_operation() {
    let rows =
        rows("transpose --ranks 4 --process-grid 4X1 --sizes 512 --axis-contiguous", "operation");
    assert_eq!(
        rows,
        json!([["X->Y", 512, 75], ["Y->Z", 512, 0], ["Z->Y", 512, 0], ["Y->X", 512, 75]])
    );

    let refused = bench("transpose --process-grid 2x2");
    assert_eq!(refused.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("is 2x2, but there are 2 ranks"));
}
