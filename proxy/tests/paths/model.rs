//! Random programs, checked after every step against plain arrays of bytes.
//!
//! Each window has a constant source area, a counter for each lane, and a target area that is handed
//! out in pieces, since the contract does not order overlapping transfers.

use super::rig::{CHANNELS, Kind, Rank, Rig, at};
use gin_proxy::{Place, SIGNAL_SLOT, Work};
use std::collections::BTreeMap;

const KINDS: [Kind; 3] = [Kind::Host, Kind::Gpu, Kind::Owned];
const COUNTERS: u64 = 4096;

/// A small seeded random number generator.
pub struct Random(pub u64);

impl Random {
    /// SplitMix64.
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.next() % bound
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len.div_ceil(8)).flat_map(|_| self.next().to_le_bytes()).take(len).collect()
    }
}

/// What a request is to bring about.
enum Effect {
    Put(Place, usize),
    Get(Place, usize),
    /// A counter reaches this.
    Count(Place, u64),
    Nothing,
}

/// The expected effects of one lane's requests, in order.
#[derive(Default)]
struct LaneModel {
    effects: Vec<Effect>,
    /// How many effects have been checked because their requests completed.
    completed: usize,
    /// How many have been checked because a later counter showed.
    covered: usize,
}

/// What every rank's windows must hold once all requests so far are done.
pub struct Model {
    random: Random,
    longest: u64,
    /// By rank and slot.
    bytes: BTreeMap<(usize, u32), Vec<u8>>,
    free_from: BTreeMap<(usize, u32), u64>,
    /// By rank, channel and peer.
    lanes: BTreeMap<(usize, u32, usize), LaneModel>,
}

impl Model {
    /// Adds a window of each kind to the rig. No transfer is to be longer than `longest`.
    pub fn new(rig: &mut Rig, seed: u64, longest: u64) -> Self {
        let mut random = Random(seed);
        let mut bytes = BTreeMap::new();
        let len = COUNTERS + 6 * longest;
        for (slot, kind) in (1..).zip(KINDS) {
            rig.add_window(slot, kind, len);
            for (index, rank) in rig.ranks.iter().enumerate() {
                rank.write(at(slot, COUNTERS), &random.bytes(2 * longest as usize));
                bytes.insert((index, slot), rank.read(at(slot, 0), len as usize));
            }
        }
        bytes.extend((0..rig.ranks.len()).map(|rank| ((rank, SIGNAL_SLOT), vec![0; 4096])));
        Self { random, longest, bytes, free_from: BTreeMap::new(), lanes: BTreeMap::new() }
    }

    /// Posts up to `requests` at once, and follows them to their end.
    pub fn run(&mut self, rig: &mut Rig, requests: usize) {
        self.free_from.clear();
        for lane in self.lanes.values_mut() {
            lane.covered = lane.effects.len();
        }
        for _ in 0..requests {
            self.post(&mut rig.ranks).unwrap_or_default();
        }
        rig.run_until(|ranks| {
            self.check(ranks);
            ranks.iter().all(Rank::is_done)
        });
        for (&(rank, slot), expected) in &self.bytes {
            let seen = rig.ranks[rank].read(at(slot, 0), expected.len());
            assert!(seen == *expected, "rank {rank}'s slot {slot} differs from the model");
        }
    }

    /// What must be added to an offset in this slot to align it.
    fn skew(slot: u32) -> u64 {
        if slot > 0 && KINDS[slot as usize - 1] == Kind::Owned { 5 } else { 0 }
    }

    fn target(&mut self, rank: usize, len: u64, aligned: bool) -> Option<Place> {
        let slot = 1 + self.random.below(3) as u32;
        let free = self.free_from.entry((rank, slot)).or_insert(COUNTERS + 2 * self.longest);
        let start = if aligned { free.next_multiple_of(8) + Self::skew(slot) } else { *free };
        (start + len <= COUNTERS + 6 * self.longest).then(|| {
            *free = start + len;
            at(slot, start)
        })
    }

    fn slice(&mut self, rank: usize, place: Place, len: usize) -> &mut [u8] {
        &mut self.bytes.get_mut(&(rank, place.slot)).unwrap()[place.offset as usize..][..len]
    }

    fn copy(&mut self, (sender, from): (usize, Place), (receiver, to): (usize, Place), len: u64) {
        let bytes = self.slice(sender, from, len as usize).to_vec();
        self.slice(receiver, to, len as usize).copy_from_slice(&bytes);
    }

    fn post(&mut self, ranks: &mut [Rank]) -> Option<()> {
        let random = &mut self.random;
        let [rank, peer] = [(); 2].map(|()| random.below(ranks.len() as u64) as usize);
        let channel = random.below(CHANNELS.into()) as u32;
        let bound = [16, 100, 2000, 10_000, self.longest][random.below(5) as usize];
        let len = 1 + random.below(bound.min(self.longest));
        let from = at(1 + random.below(3) as u32, COUNTERS + random.below(self.longest));
        let (work, effect) = match random.below(11) {
            0..3 => {
                let to = self.target(peer, len, false)?;
                self.copy((rank, from), (peer, to), len);
                (Work::Write { from, to, len: len as u32 }, Effect::Put(to, len as usize))
            }
            3 => {
                let to = self.target(peer, len, true)?;
                let len = len & !7;
                self.copy((rank, from), (peer, to), len);
                (len > 0).then_some((
                    Work::Packets { from, to, len: len as u32 },
                    Effect::Put(to, len as usize),
                ))?
            }
            4..6 => {
                let to = self.target(rank, len, false)?;
                self.copy((peer, from), (rank, to), len);
                (Work::Read { from, to, len: len as u32 }, Effect::Get(to, len as usize))
            }
            6 => {
                let value = random.next();
                let len = 1 + len as usize % 8;
                let to = self.target(peer, len as u64, value.is_multiple_of(2))?;
                self.slice(peer, to, len).copy_from_slice(&value.to_le_bytes()[..len]);
                (Work::Value { value, to, len: len as u32, is_packet: false }, Effect::Put(to, len))
            }
            7 => (Work::FlushRead { from }, Effect::Nothing),
            _ => {
                let slot = random.below(4) as u32;
                let amount = 1 + random.below(1 << 40);
                let after_reads = random.below(2) == 0;
                let to = at(
                    slot,
                    8 * (rank as u64 * u64::from(CHANNELS) + u64::from(channel)) + Self::skew(slot),
                );
                let counter = self.slice(peer, to, 8);
                let total = bytemuck::pod_read_unaligned::<u64>(counter) + amount;
                counter.copy_from_slice(&total.to_le_bytes());
                (Work::Add { to, amount, after_reads }, Effect::Count(to, total))
            }
        };
        ranks[rank].post(channel, peer, work);
        self.lanes.entry((rank, channel, peer)).or_default().effects.push(effect);
        Some(())
    }

    fn check(&mut self, ranks: &[Rank]) {
        let holds = |rank: usize, place: Place, len: usize| {
            let expected = &self.bytes[&(rank, place.slot)][place.offset as usize..][..len];
            ranks[rank].read(place, len) == expected
        };
        for (&(rank, channel, peer), lane) in &mut self.lanes {
            let shows = |effect: &Effect| match *effect {
                Effect::Put(to, len) => holds(peer, to, len),
                Effect::Get(to, len) => holds(rank, to, len),
                Effect::Count(word, total) => ranks[peer].word(word) >= total,
                Effect::Nothing => true,
            };
            let log = ranks[rank].lane(channel, peer);
            let name = (rank, channel, peer);
            assert_eq!(log.failure, None, "on {name:?}");
            let completed = &lane.effects[lane.completed..log.done as usize];
            assert!(completed.iter().all(shows), "a request of {name:?} completed early");
            lane.completed = log.done as usize;

            let uncovered = &lane.effects[lane.covered..];
            let is_signal = |effect: &Effect| matches!(effect, Effect::Count(..));
            if let Some(last) =
                uncovered.iter().rposition(|effect| is_signal(effect) && shows(effect))
            {
                let mut puts =
                    uncovered[..last].iter().filter(|effect| matches!(effect, Effect::Put(..)));
                assert!(puts.all(shows), "a signal of {name:?} overtook its data");
                lane.covered += last + 1;
            }
        }
    }
}
