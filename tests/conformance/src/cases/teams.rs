//! Teams and barriers.

use crate::rank::{Rank, assert_fault};
use gin_rt::device::FaultKind;
use gin_rt::{Grid, Result};
use gin_test_kernels::teams::*;

/// The reference: the members of each of this rank's teams, worked out from every rank's node and local rank.
fn teams(rank: &Rank) -> Result<[Vec<usize>; TEAMS]> {
    let me = rank.rank();
    let world = rank.world_size();
    let placement = rank.placement();
    let locations = rank.host_allgather(&[placement.node as u8, placement.local_rank as u8])?;
    let ranks_where =
        |wanted: &dyn Fn(usize) -> bool| (0..world).filter(|&other| wanted(other)).collect();
    let on_node = |other: usize| locations[other][0] == locations[me][0];
    let local = |other: usize| locations[other][1];
    Ok([
        ranks_where(&|_| true),
        ranks_where(&on_node),
        ranks_where(&|other| local(other) == local(me)),
        ranks_where(&|other| other / 2 == me / 2),
        ranks_where(&|other| other % 2 == me % 2),
        ranks_where(&|other| {
            on_node(other) && local(other) % 2 == local(me) % 2 && local(other) / 6 == local(me) / 6
        }),
        ranks_where(&|other| other % 2 == 1 && me % 2 == 1),
    ])
}

pub fn teams_translate_ranks_both_ways(rank: &Rank) -> Result<()> {
    let unset = vec![NONE; rank.world_size()];
    let describe = |which| {
        let own = rank.buffer_from(&[NONE])?;
        let members = rank.buffer_from(&unset)?;
        let numbers = rank.buffer_from(&unset)?;
        rank.run::<describe_team>(Grid::new(1, 1), (which, &own, &members, &numbers))?;
        Ok((own.to_vec()?[0], members.to_vec()?, numbers.to_vec()?))
    };
    for (which, team) in teams(rank)?.iter().enumerate() {
        let number = |other| {
            team.iter().position(|&member| member == other).map_or(NONE, |index| index as u32)
        };
        let members = (0..unset.len())
            .map(|index| team.get(index).map_or(NONE, |&member| member as u32))
            .collect();
        assert_eq!(
            describe(which)?,
            (number(rank.rank()), members, (0..unset.len()).map(number).collect()),
            "team {which}"
        );
    }
    assert_fault(describe(TEAMS).map(drop), FaultKind::BadTeam, "at a stride of 1 does not fit");
    Ok(())
}

pub fn barriers_on_several_teams_run_at_once(rank: &Rank) -> Result<()> {
    const ROUNDS: u32 = 6;
    let expected = teams(rank)?.map(|team| team.len() as u32 * ROUNDS * (ROUNDS + 1) / 2);
    for threads in [1, 40] {
        let cells = rank.zeros(TEAMS * rank.world_size())?;
        let sums = rank.buffer(TEAMS)?;
        if rank.rank() == threads % rank.world_size() {
            std::thread::sleep(std::time::Duration::from_millis(30));
        }
        rank.run::<barriers_at_once>(Grid::new(TEAMS, threads), (ROUNDS, &cells, &sums))?;
        assert_eq!(sums.to_vec()?, expected);
    }
    Ok(())
}
