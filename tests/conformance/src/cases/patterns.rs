//! Lanes with operations of their own, rows, packets and views.

use crate::rank::{Rank, assert_fault, assert_same, noise};
use crate::script::{GROUPS, Script};
use gin_rt::device::FaultKind;
use gin_rt::{Grid, Result, Transport};
use gin_test_kernels::patterns::*;
use gin_test_kernels::script::{action::*, by};

/// The threads in the block: two whole warps and part of a third.
const LANES: usize = 70;
/// The bytes that each lane has to itself in a window.
const LANE_BYTES: usize = 3100;

/// What `lane` of `sender` transfers: its peer, the remote offset, the local offset, and the length. Some lanes transfer nothing.
fn lane_plan(sender: usize, lane: usize, world: usize) -> Option<[usize; 4]> {
    let len = [0, 5, 64, 65, 1000, 3001][lane % 6];
    (lane % 7 != 3).then_some([
        (sender + lane) % world,
        (sender * LANES + lane) * LANE_BYTES + lane % 17,
        lane * LANE_BYTES + lane % 5,
        len,
    ])
}

pub fn each_lane_issues_its_own_operation(rank: &Rank) -> Result<()> {
    let me = rank.rank();
    let world = rank.world_size();
    let grid = Grid::new(1, LANES);
    let source = rank.filled(&noise(me, LANES * LANE_BYTES))?;
    let cells = rank.zeros(world * LANES * LANE_BYTES)?;
    let mut plan = Vec::new();
    let mut expected = vec![0; cells.len()];
    let mut signals = 0;
    for sender in 0..world {
        let data = noise(sender, LANES * LANE_BYTES);
        for lane in (0..LANES).map(|lane| lane_plan(sender, lane, world)) {
            if sender == me {
                plan.push(lane.map_or([u32::MAX, 0, 0, 0], |lane| lane.map(|word| word as u32)));
            }
            if let Some([_, there, here, len]) = lane.filter(|lane| lane[0] == me) {
                expected[there..there + len].copy_from_slice(&data[here..here + len]);
                signals += 1;
            }
        }
    }
    let mut bad = plan[..32].to_vec();
    bad[20][0] = world as u32;
    let outcome = rank.run::<each_lane_transfers>(
        Grid::new(1, 32),
        (0, &rank.buffer_from(&bad)?, &source, &cells),
    );
    assert_fault(outcome, FaultKind::BadRank, "put names rank");
    rank.host_barrier()?;
    assert!(cells.to_vec()?.iter().all(|&byte| byte == 0), "a lane of a bad call wrote");
    rank.host_barrier()?;

    let on_device = rank.buffer_from(&plan)?;
    rank.run::<each_lane_transfers>(grid, (0, &on_device, &source, &cells))?;
    let mut script = Script::default();
    script.wait_total(0, signals);
    script.record_remote(0, cells.len());
    assert_same("the cells", &script.run(rank, by::BLOCK, &source, &cells)?, &expected);

    let back = rank.zeros(source.len())?;
    let data = source.to_vec()?;
    let mut expected = vec![0; source.len()];
    rank.run::<each_lane_transfers>(grid, (1, &on_device, &back, &cells))?;
    for [_, _, here, len] in (0..LANES).filter_map(|lane| lane_plan(me, lane, world)) {
        expected[here..here + len].copy_from_slice(&data[here..here + len]);
    }
    assert_same("what came back", &back.to_vec()?, &expected);
    Ok(())
}

pub fn strided_puts_and_gets_move_only_their_rows(rank: &Rank) -> Result<()> {
    const LEN: usize = 40_000;
    for (group, [rows, len, remote_stride, local_stride]) in GROUPS
        .into_iter()
        .flat_map(|group| [(group, [150, 3, 7, 5]), (group, [37, 515, 1000, 517])])
    {
        let local = rank.filled(&noise(rank.rank(), 2 * LEN))?;
        let remote = rank.zeros(LEN)?;
        let mut script = Script::default();
        let strides = (remote_stride << 32 | local_stride) as u64;
        script.step(PUT_STRIDED, rank.next(), [1, 2, len], rows, strides);
        script.barrier(0);
        script.record_remote(0, LEN);
        script.step(GET_STRIDED, rank.next(), [1, LEN, len], rows, strides);
        script.flush();
        script.record_local(LEN, LEN);
        let theirs = noise(rank.previous(), LEN);
        let mine = noise(rank.rank(), 2 * LEN);
        let mut expected = [&[0; LEN], &mine[LEN..]].concat();
        for row in 0..rows {
            expected[1 + row * remote_stride..][..len]
                .copy_from_slice(&theirs[2 + row * local_stride..][..len]);
            expected[LEN + row * local_stride..][..len]
                .copy_from_slice(&mine[2 + row * local_stride..][..len]);
        }
        assert_same("what was seen", &script.run(rank, group, &local, &remote)?, &expected);
    }
    Ok(())
}

pub fn an_indexed_put_scatters_rows_unless_one_is_outside(rank: &Rank) -> Result<()> {
    let rows: Vec<_> = (0..90).map(|row| [row * 37 % 101, row * row % 101]).collect();
    for row_len in [1, 100] {
        let data = |rank| bytemuck::pod_collect_to_vec::<u8, u16>(&noise(rank, 202 * row_len));
        let source = rank.filled(&data(rank.rank()))?;
        let cells = rank.zeros(101 * row_len)?;
        let put = |blocks: usize, rows: &[[u32; 2]]| {
            rank.run::<put_rows>(
                Grid::new(blocks, 70),
                (&rank.buffer_from(rows)?, row_len, &source, &cells),
            )
        };
        assert_fault(
            put(1, &[[90 * 37 % 101, 0], [101, 0]]),
            FaultKind::OutOfBounds,
            "is outside the destination, `to`, at that rank",
        );
        rank.host_barrier()?;
        put(3, &rows)?;
        rank.host_barrier()?;
        let theirs = data(rank.previous());
        let mut expected = vec![0; cells.len()];
        for [to, from] in rows.iter().map(|row| row.map(|row| row as usize * row_len)) {
            expected[to..to + row_len].copy_from_slice(&theirs[from..from + row_len]);
        }
        assert_same("the cells", &cells.to_vec()?, &expected);
    }
    Ok(())
}

pub fn packets_carry_their_own_flags(rank: &Rank) -> Result<()> {
    const DATA: usize = 4004;
    let local = rank.filled(&noise(rank.rank(), 6 * DATA))?;
    let remote = rank.zeros(2 * DATA)?;
    // Every round lands on the last one's packets.
    for (round, group) in GROUPS.into_iter().enumerate() {
        let flag = u64::from(u32::MAX) - round as u64;
        let mut script = Script::default();
        script.step(PUT_PACKETS, rank.next(), [0, round * DATA, DATA], 4 * DATA, flag);
        script.step(WAIT_PACKETS, rank.previous(), [0, 3 * DATA, DATA], 0, flag);
        script.record_local(3 * DATA, DATA);
        let expected = &noise(rank.previous(), 3 * DATA)[round * DATA..][..DATA];
        assert_same("the data", &script.run(rank, group, &local, &remote)?, expected);
        rank.host_barrier()?;
    }
    let unflagged = Script::default().step(PUT_PACKETS, rank.next(), [0, 0, 4], 8, 0).run(
        rank,
        by::WARP,
        &local,
        &remote,
    );
    assert_fault(unflagged.map(drop), FaultKind::ZeroFlag, "flag of 0");
    Ok(())
}

pub fn single_packets_go_round_the_ring(rank: &Rank) -> Result<()> {
    const LAPS: usize = 10;
    let packets = rank.zeros(40)?;
    let numbers = rank.buffer(40)?;
    rank.run::<relay_packets>(Grid::new(1, 40), (LAPS as u32, &packets, &numbers))?;
    let hops = (LAPS - 1) * rank.world_size() + rank.previous() + 1;
    assert_same("the numbers", &numbers.to_vec()?, &Vec::from_iter(hops as u32..hops as u32 + 40));
    Ok(())
}

pub fn a_direct_peers_window_can_be_viewed(rank: &Rank) -> Result<()> {
    let cells = rank.zeros(77)?;
    let seen = rank.buffer(77)?;
    let direct = rank.buffer(1)?;
    rank.run::<write_through_view>(Grid::new(1, 64), (&cells, &seen, &direct))?;
    let first = 100 * rank.previous() as u32;
    assert_same("the cells", &seen.to_vec()?, &Vec::from_iter(first..first + 77));
    assert_eq!(
        direct.to_vec()?,
        [[u32::from(rank.placement().paths[rank.next()] == Transport::Direct); 2]]
    );
    Ok(())
}
