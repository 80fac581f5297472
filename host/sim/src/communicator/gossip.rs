//! Carries the gossip of the members' failure handlers, in place of the failure detector's sockets.

use crate::world::WorldId;
use gin_host::internals::GossipChannel;

/// The way from one member's failure handler to the others'.
pub struct SimGossipChannel {
    pub world: WorldId,
    pub member: usize,
}

impl GossipChannel for SimGossipChannel {
    fn flush(&self) {
        if let Ok(world) = self.world.get() {
            world.state().poll_handler(self.member);
        }
    }

    fn close(&self) {
        let Ok(world) = self.world.get() else { return };
        let mut state = world.state();
        state.poll_handler(self.member);
        let goodbye = state.communicators.member(self.member).failures.goodbye();
        state.broadcast(self.member, &goodbye);
        state.communicators.member_mut(self.member).has_left = true;
    }
}
