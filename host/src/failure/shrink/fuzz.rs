//! Shrinking after a plan with nonsense members.

use super::*;
use crate::failure::GossipChannel;
use gin_fuzz::Target;
use std::sync::{Arc, Weak};

const RANK: usize = 1;
const WORLD: usize = 3;

/// The channel of a rank that nobody listens to.
struct Alone(Weak<FailureHandler>);

impl GossipChannel for Alone {
    fn flush(&self) {
        self.0.upgrade().unwrap().poll(&mut |_| ());
    }

    fn close(&self) {}
}

/// Notes whether a plan was followed, and ends the call at its first wait.
#[derive(Default)]
struct Spy {
    has_connected: bool,
}

impl ShrinkEnvironment for Spy {
    type Communicator = ();

    fn wait(&mut self, _: Duration, _: &[usize]) -> Result<()> {
        Err(aborted())
    }

    fn listen(&mut self, _: &ShrinkPlan) -> Result<String> {
        unreachable!("rank 0 never joins")
    }

    fn connect(&mut self, plan: &ShrinkPlan, rank: usize) -> Result<()> {
        assert_eq!(plan.members[rank], RANK);
        self.has_connected = true;
        Ok(())
    }
}

fn is_followed(members: &[usize]) -> bool {
    let handler = Arc::new(FailureHandler::new(RANK, WORLD, Arc::default()));
    handler.set_channel(Box::new(Alone(Arc::downgrade(&handler))));
    let plan = ShrinkPlan {
        round: 1,
        members: members.to_vec(),
        root: String::new(),
        uses_other_interface: false,
    };
    handler.on_gossip(0, Gossip::Shrink(ShrinkMessage::Plan(plan)));
    let mut spy = Spy::default();
    let _ = shrink(&handler, &mut spy, Quorum::Required, Duration::from_secs(60));
    spy.has_connected
}

#[test]
fn fuzz_plans_to_shrink() {
    let target = Target { name: "plans", cost: 40, max_bytes: 1 << 20, least_percent: 5 };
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
        let was_followed = case.measure(|| is_followed(&members));
        if was_followed {
            let is_valid = members.is_sorted_by(|a, b| a < b) && members.last() < Some(&WORLD);
            assert!(is_valid, "{:?} was followed", &members[..members.len().min(9)]);
        }
        was_followed
    });
}

#[test]
fn a_plan_counts_only_if_its_members_are_ranks_in_their_order() {
    for members in [&[1, WORLD][..], &[1, 1], &[2, 1], &[]] {
        assert!(!is_followed(members), "{members:?}");
    }
    assert!(is_followed(&[1, 2]));
}
