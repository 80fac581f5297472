//! Lists of ranks in messages.

/// The most runs of consecutive ranks that a message shows.
const MAX_RUNS: usize = 12;

/// Names `ranks`, as in `no rank`, `rank 2` or `ranks 0-3, 7`. A long list is cut short.
pub fn name_ranks(ranks: &[usize]) -> String {
    match ranks {
        [] => return "no rank".into(),
        [rank] => return format!("rank {rank}"),
        _ => {}
    }
    let mut runs = Vec::new();
    for run in ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
        if runs.len() == MAX_RUNS {
            runs.push(format!("... ({} in all)", ranks.len()));
            break;
        }
        runs.push(match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    }
    format!("ranks {}", runs.join(", "))
}

#[cfg(test)]
mod tests {
    use super::name_ranks;

    #[test]
    fn runs_are_joined_and_only_twelve_are_shown() {
        assert_eq!(name_ranks(&[]), "no rank");
        assert_eq!(name_ranks(&[2]), "rank 2");
        assert_eq!(name_ranks(&[0, 1, 2, 3, 7, 9, 10]), "ranks 0-3, 7, 9-10");
        let even = Vec::from_iter((0..26).step_by(2));
        let twelve = "ranks 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22";
        assert_eq!(name_ranks(&even[..12]), twelve);
        assert_eq!(name_ranks(&even), format!("{twelve}, ... (13 in all)"));
    }
}
