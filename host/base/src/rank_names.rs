//! Lists of ranks, for people.

/// Such as `ranks 0-3, 7`.
pub fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 12;
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(run).collect();
    let more =
        if runs.len() > SHOWN { format!(", ... ({} in all)", ranks.len()) } else { String::new() };
    match ranks {
        [] => "no rank".into(),
        [rank] => format!("rank {rank}"),
        _ => format!("ranks {}{more}", runs[..runs.len().min(SHOWN)].join(", ")),
    }
}
