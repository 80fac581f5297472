//! A transport that records what it is given and completes only what a test tells it to.

use gin_proxy::{Completion, LaneId, Limits, LinkLayer, RequestId, Route, Status, Transport, Work};
use std::net::Ipv6Addr;

/// One call of `Transport::push`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pushed {
    pub lane: LaneId,
    pub id: RequestId,
    pub work: Work,
}

impl Pushed {
    pub fn succeeds(&self) -> Completion {
        Completion::success(self.id)
    }

    pub fn fails(&self, status: u32, vendor_error: u32) -> Completion {
        Completion::failure(self.id, Status::Verbs(status), vendor_error)
    }
}

/// The transport under the engine in these tests.
pub struct FakeTransport {
    limits: Limits,
    /// The link layer of each channel's device. Each channel has a device of its own.
    links: Vec<LinkLayer>,
    /// The requests that have been pushed but not submitted.
    queued: Vec<Pushed>,
    /// Only submitted requests appear here, so that a missing doorbell fails a test.
    pub sent: Vec<Pushed>,
    pub abandoned: Vec<LaneId>,
    /// What the next poll returns.
    pub script: Vec<Completion>,
}

impl FakeTransport {
    pub fn new(limits: Limits, links: Vec<LinkLayer>) -> Self {
        Self { limits, links, queued: vec![], sent: vec![], abandoned: vec![], script: vec![] }
    }

    /// Counts requests whether or not they were submitted.
    pub fn pushes(&self) -> usize {
        self.queued.len() + self.sent.len()
    }
}

impl Transport for FakeTransport {
    type Region = ();

    fn limits(&self) -> Limits {
        self.limits
    }

    fn set_region(&mut self, _: u32, _: Option<()>) -> Option<()> {
        None
    }

    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        assert!(!self.abandoned.contains(&lane), "{work:?} was pushed to abandoned {lane:?}");
        self.queued.push(Pushed { lane, id, work });
    }

    fn submit(&mut self) {
        self.sent.append(&mut self.queued);
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.script);
    }

    fn abandon(&mut self, lane: LaneId) {
        self.abandoned.push(lane);
    }

    fn device(&self, lane: LaneId) -> u8 {
        lane.channel as u8
    }

    /// Device `d` is `mlx5_d`, port `d + 1`, and reaches peer `p` from `fe80::d:aa` at `fe80::d:p`.
    fn route(&self, device: u8, lane: LaneId) -> Route {
        let gid = |host| Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, device.into(), host);
        let link = self.links[usize::from(device)];
        Route::rdma(&format!("mlx5_{device}"), device + 1, link, [gid(0xaa), gid(lane.peer as u16)])
    }
}
