//! Broken kernels, each beside its fixed twin. The lines that a report must name end in `// <-`.

mod barriers;
mod deadlocks;
mod destinations;
mod incremental_waits;
mod resets;
mod sources;
mod writes;

use gin_rt::device::{Kernel, Window};
use gin_rt::sim::{Finding, FindingKind, Simulation};
use gin_rt::{Communicator, Config, Grid, Result};
use std::collections::BTreeSet;
use std::ops::Range;

/// The elements of each message.
const LEN: usize = 16;
const ROUNDS: u32 = 3;

/// What every kernel here takes: a window to send from and one to receive in, of `LEN` for each rank.
type Windows = (Window<u32>, Window<u32>);

/// A host that launches `K` once.
fn launch<K: Kernel<Params = Windows>>(grid: Grid) -> impl Fn(&Communicator) -> Result<()> {
    move |comm| {
        let len = LEN * comm.world_size();
        let send = comm.window::<u32>(len)?;
        let recv = comm.window::<u32>(len)?;
        comm.run::<K>(grid, (&send, &recv))
    }
}

/// Checks that `Broken` shows `kind` within 20 seeds, through the network and on the direct path, and that the
/// report names only marked lines. `Fixed` must show nothing in 500 seeds. Returns the network's finding.
fn check<Broken, Fixed>(ranks: usize, grid: Grid, kind: FindingKind) -> Finding
where
    Broken: Kernel<Params = Windows>,
    Fixed: Kernel<Params = Windows>,
{
    let networked = Simulation::new(ranks);
    let direct = Simulation::new(ranks).config(&Config::default().pretend_node_size(ranks));
    networked.clone().seeds(0..500).run(launch::<Fixed>(grid)).unwrap();
    direct.clone().seeds(0..50).run(launch::<Fixed>(grid)).unwrap();
    let catch = |simulation: Simulation| {
        let finding =
            simulation.seeds(0..20).run(launch::<Broken>(grid)).expect_err("it is broken");
        println!("{finding}");
        assert_eq!(finding.kind, kind);
        let threads = finding.parties.iter().filter(|party| party.thread.is_some());
        let places = BTreeSet::from_iter(threads.map(|party| party.location.unwrap()));
        assert!(!places.is_empty());
        for place in places {
            let source = std::fs::read_to_string(place.file()).unwrap();
            assert!(
                source.lines().nth(place.line() as usize - 1).unwrap().ends_with("// <-"),
                "{place}"
            );
        }
        finding
    };
    catch(direct);
    catch(networked)
}

/// The ranks of a finding's parties, in order.
fn ranks_of(finding: &Finding) -> Vec<usize> {
    finding.parties.iter().map(|party| party.rank).collect()
}

/// The rank and the bytes of a race on memory.
fn memory_of(finding: &Finding) -> Option<(usize, Range<usize>)> {
    finding.memory.clone().map(|memory| (memory.rank, memory.bytes))
}
