//! `--csv` and `--plot`.

use crate::support::{assert_fails, bench, printed, rows};
use serde_json::Value;
use std::fs;

#[test]
fn csv_has_the_fields_of_json() {
    for (name, nested) in [("put-latency", "sides.1.path"), ("allreduce", "simulated.seed")] {
        // A simulated run repeats exactly, and its link model's text has commas.
        let run = |format| {
            let flags = "--backend sim --link-model --sizes 8,1K --iters 2";
            bench(&format!("{name} {flags} {format}")).output().unwrap()
        };
        let json = rows(&run("--json"));
        let text = printed(&run("--csv"));
        let mut reader = csv::Reader::from_reader(text.as_bytes());
        let names = reader.headers().unwrap().clone();
        let records: Vec<_> = reader.records().map(Result::unwrap).collect();
        assert!(text.starts_with("bench,bytes,p50_us,") && records.len() == 2, "{text}");
        assert!(names.iter().any(|name| name == nested), "{text}");
        for (row, record) in json.iter().zip(&records) {
            for field in row.as_object().unwrap().keys() {
                assert!(names.iter().any(|name| name.split('.').next() == Some(field)), "{field}");
            }
            for (name, cell) in names.iter().zip(record).filter(|(name, _)| !name.ends_with("pid"))
            {
                match row.pointer(&format!("/{}", name.replace('.', "/"))).unwrap() {
                    Value::Null => assert_eq!(cell, "", "{name}"),
                    Value::String(text) => assert_eq!(cell, text, "{name}"),
                    other => assert_eq!(&cell.parse::<Value>().unwrap(), other, "{name}"),
                }
            }
        }
    }
    assert_fails(&mut bench("rate --csv --json"), 2, "cannot be used with");
}

/// The value of the attribute `name` of each point in a plot.
fn coordinates(svg: &str, name: &str) -> Vec<f64> {
    let points = svg.lines().filter(|line| line.starts_with("<circle"));
    let value = |point: &str| {
        point.split_once(&format!(" {name}=\""))?.1.split('"').next()?.parse::<f64>().ok()
    };
    points.map(|point| value(point).unwrap()).collect()
}

#[test]
fn a_plot_puts_each_row_on_logarithmic_axes_and_says_what_ran() {
    let folder = tempfile::tempdir().unwrap();
    let plot = |arguments: &str| {
        let mut command = bench(&format!("{arguments} --iters 1 --json --plot Plot.SVG"));
        let rows = rows(&command.current_dir(&folder).output().unwrap());
        (rows, fs::read_to_string(folder.path().join("Plot.SVG")).unwrap())
    };
    let (rows, svg) = plot("bandwidth --backend sim --link-model --sizes 64,8,4K");
    let rates = [1, 0, 2].map(|row| rows[row]["gb_per_s"].as_f64().unwrap().ln());
    for (axis, values) in [("cx", [3.0, 6.0, 12.0]), ("cy", rates)] {
        let share = |at: &[f64]| (at[1] - at[0]) / (at[2] - at[0]);
        assert!((share(&coordinates(&svg, axis)) - share(&values)).abs() < 0.02, "{axis}: {svg}");
    }
    for words in ["bandwidth: sim backend", "SIMULATED", "GB/s", "4 KiB"] {
        assert!(svg.contains(words), "{words}: {svg}");
    }

    let (_, svg) = plot("barrier");
    assert!(coordinates(&svg, "cx").len() == 4 && svg.contains("not network figures"), "{svg}");
    let (_, svg) = plot("halo --sizes 256");
    assert!(svg.contains("exchange, p50") && svg.contains("start+wait, p99"), "{svg}");
    // No bytes give no bandwidth, which has no logarithm.
    assert!(coordinates(&plot("bandwidth --sizes 0").1, "cx").is_empty());
}

#[test]
fn a_plot_that_cannot_be_written_is_refused_before_the_run() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("folder.svg")).unwrap();
    for (file, words) in [
        ("plot.png", "must end in .svg"),
        ("missing/plot.svg", "--plot cannot write missing/plot.svg"),
        ("folder.svg", "--plot cannot write folder.svg"),
    ] {
        assert_fails(bench(&format!("rate --plot {file}")).current_dir(&folder), 2, words);
    }
}

/// A plot that is rewritten in place is empty for a moment, and stays so if the run ends then.
#[test]
fn a_plot_is_replaced_whole_by_an_ordinary_file() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("plot.svg");
    fs::write(&plot, "earlier").unwrap();
    let earlier = fs::File::open(&plot).unwrap();
    let mut command = bench("put-latency --backend sim --sizes 8,16 --iters 2 --plot plot.svg");
    printed(&command.current_dir(&folder).output().unwrap());

    assert_eq!(std::io::read_to_string(&earlier).unwrap(), "earlier");
    assert!(fs::read_to_string(&plot).unwrap().contains("<circle"));
    assert_eq!(plot.metadata().unwrap().permissions(), earlier.metadata().unwrap().permissions());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
