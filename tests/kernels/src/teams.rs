//! Teams, and barriers on them.

use gin_device::prelude::*;

/// A rank that is in no team, or a place that no member has.
pub const NONE: u32 = u32::MAX;
/// The number of teams that `team` knows.
pub const TEAMS: usize = 7;

/// The world, the node, the rail, and then some splits.
fn team(gin: Gin, which: usize) -> Result<Option<Team>, Fault> {
    let world = gin.world();
    Ok(Some(match which {
        0 => world,
        1 => gin.node(),
        2 => gin.rail(),
        3 => world.row(2)?,
        4 => world.column(2)?,
        5 => gin.node().column(2)?.row(3)?,
        6 => return world.strided(1, 2, world.size() / 2),
        _ => return world.strided(1, 1, world.size()),
    }))
}

/// Stores this rank's number in team `which`, each member's world rank, and each rank's number.
#[kernel]
pub fn describe_team(
    gin: Gin,
    which: usize,
    own: Buffer<u32>,
    members: Buffer<u32>,
    numbers: Buffer<u32>,
) -> Result<(), Fault> {
    let Some(team) = team(gin, which)? else { return Ok(()) };
    own.store(0, team.rank() as u32)?;
    for member in 0..team.size() {
        members.store(member, team.world_rank(member)? as u32)?;
    }
    for rank in gin.ranks() {
        numbers.store(rank, team.rank_of(rank).map_or(NONE, |number| number as u32))?;
    }
    Ok(())
}

/// Block `b` works on team `b`, with barriers of its own. In each round it puts the round's number to
/// its cell at every member, passes a barrier, and adds all members' cells here to its sum.
#[kernel]
pub fn barriers_at_once(
    gin: Gin,
    rounds: u32,
    cells: Window<u32>,
    sums: Buffer<u32>,
) -> Result<(), Fault> {
    let block = gin.block();
    let me = gin.thread();
    let Some(team) = team(gin, block.index())? else { return Ok(()) };
    let gin = gin.context(block.index() % gin.contexts())?;
    let signal = Signal::new(block.index());
    let cells = cells.chunk(block.index(), gin.world_size())?;
    let sum = sums.atomic(block.index(), Scope::Block)?;
    for round in 1..=rounds {
        for member in block.stride(team.size()) {
            gin.put_value(me, team.world_rank(member)?, cells, gin.rank(), round)?;
        }
        gin.barrier(block, team, signal)?;
        for member in block.stride(team.size()) {
            sum.fetch_add(cells.load(team.world_rank(member)?)?, Ordering::Relaxed);
        }
        // Nobody starts the next round while a member is reading, by either way of saying so.
        if round % 2 == 0 {
            gin.sync_team(block, team, signal)?;
        } else {
            for peer in team.world_ranks() {
                gin.signal(block, peer, signal.at(TEAMS))?;
            }
            gin.wait_next_from_team(block, team, signal.at(TEAMS))?;
        }
    }
    Ok(())
}
