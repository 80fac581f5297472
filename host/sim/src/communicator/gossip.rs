//! Carries the gossip of the members' failure handlers, in place of the failure detector's sockets.

use crate::communicator::connect::MemberHandle;
use gin_host::internals::GossipChannel;

impl GossipChannel for MemberHandle {
    fn flush(&self) {
        if let Ok(world) = self.world.get() {
            world.state().poll_handler(self.member);
        }
    }

    fn close(&self) {
        let Ok(world) = self.world.get() else { return };
        let mut state = world.state();
        state.poll_handler(self.member);
        let goodbye = state.members[self.member].failures.goodbye();
        state.broadcast(self.member, &goodbye);
        state.members[self.member].has_left = true;
    }
}
