//! Shrinking after a plan with nonsense members.

use super::*;
use crate::communicator::Shrinker;
use crate::setup::Origin;
use crate::{Backend, Communicator, Config, Transport, run_local};
use gin_base::error::ErrorKind;
use gin_base::job::{Job, Token};
use gin_fuzz::Target;
use std::net::Ipv4Addr;

const RANK: usize = 1;
const WORLD: usize = 3;

/// Runs `test` on one rank of a job, with a way to shrink after hearing a plan with some members.
fn with_shrink(test: impl Fn(&dyn Fn(&[usize]) -> Result<Communicator>) + Sync) {
    let config = Config::default().backend(Backend::Cpu).transport(Transport::Direct);
    let origin = Origin {
        // Nobody else comes.
        config: config.clone().timeout(Duration::from_millis(1)),
        token: Token::random().unwrap(),
        address: Ipv4Addr::LOCALHOST.into(),
    };
    // Never mutated, so that only a name of the test's own is listened at or called.
    let root = Job::local_processes(1).unwrap()[0].root.to_string();
    let body = |comm: &Communicator| {
        let runtime = comm.runtime();
        let inbox = &comm.runtime().watch.inbox;
        let shrink = |members: &[usize]| {
            let round = inbox.roll.state().round + 1;
            // The second counts if the first is ignored, and ends the call at once.
            for members in [members.to_vec(), vec![0]] {
                inbox.hear(News::Plan { round, members, root: root.clone() });
            }
            origin.shrink(runtime, Quorum::Required)
        };
        if comm.rank() == RANK {
            test(&shrink);
        }
        Result::<()>::Ok(())
    };
    run_local(WORLD, &config, body).unwrap();
}

fn was_followed(outcome: &Result<Communicator>) -> bool {
    !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerFailed)
}

#[test]
fn fuzz_plans_to_shrink() {
    let target = Target { name: "plans", cost: 40, max_bytes: 1 << 20, least_percent: 5 };
    with_shrink(|shrink| {
        target.run(|case| {
            let mut members = case.pick(&[&[0, 1, 2][..], &[0, 1], &[1, 2]]).to_vec();
            let at = case.random.usize(..members.len());
            let odd = case.boundary() as usize;
            match case.random.u8(..6) {
                0 => members[at] = odd,
                1 => members.insert(at, odd),
                2 => members.truncate(at),
                3 => case.random.shuffle(&mut members),
                4 => members = members.repeat(odd % 30_000),
                _ => _ = members.remove(at),
            }
            let outcome = case.measure(|| shrink(&members));
            if was_followed(&outcome) {
                let is_sound = members.is_sorted_by(|a, b| a < b) && members.last() < Some(&WORLD);
                assert!(is_sound, "{:?} was followed", &members[..members.len().min(9)]);
            }
            was_followed(&outcome)
        })
    });
}

#[test]
fn a_plan_counts_only_if_its_members_are_ranks_in_their_order() {
    with_shrink(|shrink| {
        for members in [&[1, WORLD][..], &[1, 1], &[2, 1], &[]] {
            assert!(!was_followed(&shrink(members)), "{members:?}");
        }
        assert!(was_followed(&shrink(&[1, 2])));
    });
}
