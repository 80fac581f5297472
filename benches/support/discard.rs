//! A transport that discards its work, so that only the ring and the engine are measured.

use gin_proxy::{Batch, Completion, LaneId, Limits, RequestId, Route, Sleep, Transport, Work};
use gin_rt::{Error, ErrorKind, Result};

/// A summary of some puts. Comparing what was posted with what reached the transport checks that none was
/// lost, repeated or changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Checksum {
    pub puts: u64,
    /// The sum of their destination offsets.
    pub offsets: u64,
}

impl Checksum {
    #[inline(always)]
    pub fn add(&mut self, puts: u64, offsets: u64) {
        self.puts += puts;
        self.offsets += offsets;
    }

    /// Fails unless this, which is what a transport got, equals `posted`.
    pub fn verify(self, posted: Self) -> Result<()> {
        if self == posted {
            return Ok(());
        }
        let why = format!("the transport got {self:?}, but {posted:?} were posted");
        Err(Error::new(ErrorKind::Transfer, why))
    }
}

/// A transport that only counts its writes. It completes each lane's last request at the next poll.
pub struct Discard {
    world: usize,
    /// For each lane, its last request since the previous poll.
    latest: Vec<Option<RequestId>>,
    /// The lanes that have such a request.
    touched: Vec<usize>,
    pub seen: Checksum,
}

impl Discard {
    pub fn new(channels: usize, world: usize) -> Self {
        Self {
            world,
            latest: vec![None; channels * (world + 1)],
            touched: Vec::new(),
            seen: Checksum::default(),
        }
    }

    #[inline(always)]
    fn finish(&mut self, lane: LaneId, id: RequestId) {
        let index = lane.index(self.world);
        if self.latest[index].replace(id).is_none() {
            self.touched.push(index);
        }
    }
}

impl Transport for Discard {
    type Region = ();

    fn limits(&self) -> Limits {
        Limits {
            queue_depth: 256,
            max_host_message: 1 << 30,
            max_gpu_message: 1 << 30,
            flush_reads: false,
        }
    }

    fn set_region(&mut self, _: u32, _: Option<()>) -> Option<()> {
        None
    }

    #[inline(always)]
    fn push(&mut self, lane: LaneId, id: RequestId, work: Work) {
        if let Work::Write { to, .. } = work {
            self.seen.add(1, to.offset);
        }
        self.finish(lane, id);
    }

    #[inline(always)]
    fn push_batch(&mut self, lane: LaneId, batch: &Batch) {
        if let Work::Write { .. } = batch.work {
            let offsets = batch.offsets.iter().map(|offsets| offsets.remote);
            self.seen.add(batch.offsets.len() as u64, offsets.sum());
        }
        self.finish(lane, batch.last_id());
    }

    fn submit(&mut self) {}

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.extend(
            self.touched
                .drain(..)
                .filter_map(|lane| self.latest[lane].take())
                .map(Completion::success),
        );
    }

    fn sleep(&self) -> Sleep<'_> {
        Sleep { sockets: None, limit: None }
    }

    fn abandon(&mut self, _: LaneId) {}

    fn device(&self, _: LaneId) -> u8 {
        0
    }

    fn route(&self, _: u8, _: LaneId) -> Route {
        Route::named("discard")
    }
}
