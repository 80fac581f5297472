//! Whole jobs that shrink on one thread, while ranks die at random moments.
//!
//! Each rank is a coroutine. The network floods gossip as the failure detector does, in any order
//! that keeps each link's own, and a rank that dies may have sent its last message to only some ranks.

use super::*;
use crate::failure::GossipChannel;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use gin_proxy::Health;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

const WORLD: usize = 4;

/// A message, with its origin and its number there. `None` is the end of the link.
type Frame = Option<(usize, usize, Gossip)>;

/// What the ranks of a job share.
struct Network {
    random: fastrand::Rng,
    /// By sender and receiver.
    links: BTreeMap<[usize; 2], VecDeque<Frame>>,
    /// By receiver and origin, the number of the latest message.
    latest: [[usize; WORLD]; WORLD],
    /// The ranks that have begun to connect, by the plan's root.
    connecting: BTreeMap<String, BTreeSet<usize>>,
    /// The ranks that are going to die, or have.
    victims: Vec<usize>,
    dead: Vec<usize>,
}

impl Network {
    fn flood(&mut self, from: usize, frame: Frame) {
        for to in (0..WORLD).filter(|&to| to != from) {
            self.links.entry([from, to]).or_default().push_back(frame.clone());
        }
    }

    fn broadcast(&mut self, origin: usize, gossip: &Gossip) {
        self.latest[origin][origin] += 1;
        self.flood(origin, Some((origin, self.latest[origin][origin], gossip.clone())));
    }

    fn kill(&mut self, rank: usize) {
        for (_, link) in self.links.range_mut([rank, 0]..[rank + 1, 0]) {
            if self.random.bool() {
                link.pop_back();
            }
        }
        self.flood(rank, None);
        self.dead.push(rank);
    }

    /// Gives `handler` the next frame from rank `from`.
    fn deliver(&mut self, from: usize, handler: &FailureHandler) {
        let to = handler.rank();
        match self.links.get_mut(&[from, to]).and_then(VecDeque::pop_front) {
            Some(Some((origin, number, gossip))) if number > self.latest[to][origin] => {
                self.latest[to][origin] = number;
                self.flood(to, Some((origin, number, gossip.clone())));
                handler.on_gossip(origin, gossip);
            }
            Some(None) if handler.departure(from).is_none() => {
                let death = Gossip::Failure(Failure::of(from, FailureKind::Died, "it died"));
                self.broadcast(to, &death);
                handler.on_gossip(to, death);
            }
            _ => {}
        }
    }
}

/// One rank's way to the network.
#[derive(Clone)]
struct Port {
    network: Arc<Mutex<Network>>,
    handler: Weak<FailureHandler>,
    rank: usize,
}

impl Port {
    fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }
}

impl GossipChannel for Port {
    fn flush(&self) {
        let handler = self.handler.upgrade().unwrap();
        handler.poll(&mut |gossip| self.network().broadcast(self.rank, gossip));
    }

    fn close(&self) {}
}

/// One rank's surroundings in a test, where the rank is a coroutine that yields whenever it waits.
struct Environment<'a> {
    port: Port,
    yielder: &'a Yielder<(), ()>,
}

impl ShrinkEnvironment for Environment<'_> {
    /// The root and members of the plan.
    type Communicator = (String, Vec<usize>);

    fn wait(&mut self, _: Duration, _: &[usize]) -> Result<()> {
        self.yielder.suspend(());
        Ok(())
    }

    fn listen(&mut self, _: &ShrinkPlan) -> Result<String> {
        Ok(self.port.network().random.u64(..).to_string())
    }

    /// It may fail on a rank that is about to die, and on any rank once a member has died.
    fn connect(&mut self, plan: &ShrinkPlan, _: usize) -> Result<Self::Communicator> {
        let rank = self.port.rank;
        self.port.network().connecting.entry(plan.root.clone()).or_default().insert(rank);
        loop {
            self.yielder.suspend(());
            let mut network = self.port.network();
            let may_fail = network.victims.contains(&rank)
                || plan.members.iter().any(|member| network.dead.contains(member));
            if network.connecting[&plan.root].len() == plan.members.len() {
                if may_fail && network.random.bool() {
                    fail!(Setup, "the last exchange failed");
                }
                return Ok((plan.root.clone(), plan.members.clone()));
            }
            if let Some(failure) = self.port.handler.upgrade().unwrap().shrink_obstacle(plan) {
                fail!(PeerFailed, "{failure}");
            }
        }
    }
}

/// The outcome of `shrink` on each rank that lives.
fn shrink_with_victims(seed: u64) -> BTreeMap<usize, Result<(String, Vec<usize>)>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let count = random.usize(1..=2);
    let victims = random.choose_multiple(0..WORLD, count);
    let network = Arc::new(Mutex::new(Network {
        random: random.fork(),
        links: BTreeMap::new(),
        latest: Default::default(),
        connecting: BTreeMap::new(),
        victims: victims.clone(),
        dead: Vec::new(),
    }));
    let mut handlers = Vec::new();
    let mut running = BTreeMap::new();
    for rank in 0..WORLD {
        // The clock stands still, so that nothing ends by a timeout.
        let health = Arc::new(Health::on_clock(Arc::default()));
        let handler = Arc::new(FailureHandler::new(rank, WORLD, health));
        let port = Port { network: network.clone(), handler: Arc::downgrade(&handler), rank };
        handler.set_channel(Box::new(port.clone()));
        handlers.push(handler.clone());
        let call = Coroutine::new(move |yielder, ()| {
            let mut environment = Environment { port, yielder };
            shrink(&handler, &mut environment, Quorum::Required, Duration::from_secs(60))
        });
        running.insert(rank, call);
    }
    let mut outcomes = BTreeMap::new();
    for _ in 0..100_000 {
        let [rank, from] = [(); 2].map(|()| random.usize(..WORLD));
        if network.lock().unwrap().dead.contains(&rank) {
            continue;
        }
        let sent_before = network.lock().unwrap().latest[rank][rank];
        if rank != from {
            network.lock().unwrap().deliver(from, &handlers[rank]);
        } else if let Some(call) = running.get_mut(&rank)
            && let CoroutineResult::Return(outcome) = call.resume(())
        {
            running.remove(&rank);
            outcomes.insert(rank, outcome);
        }
        // Victims mostly die in the middle of a broadcast.
        let has_sent = network.lock().unwrap().latest[rank][rank] != sent_before;
        if victims.contains(&rank) && random.u32(..if has_sent { 3 } else { 500 }) == 0 {
            network.lock().unwrap().kill(rank);
        }
        if running.keys().all(|rank| victims.contains(rank)) {
            outcomes.retain(|rank, _| !victims.contains(rank));
            return outcomes;
        }
    }
    panic!("seed {seed} hangs");
}

#[test]
fn the_survivors_get_the_same_communicator_whenever_other_ranks_die() {
    for seed in 0..1000 {
        let outcomes = shrink_with_victims(seed);
        let first = outcomes.values().find_map(|outcome| outcome.as_ref().ok());
        let is_agreed = |(rank, outcome): (&usize, &Result<_>)| {
            outcome.as_ref().ok() == first && first.is_some_and(|it| it.1.contains(rank))
        };
        assert!(outcomes.iter().all(is_agreed), "seed {seed}: {outcomes:?}");
    }
}
