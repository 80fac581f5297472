//! Several like requests on one lane, which a transport can take with one lookup of the lane and
//! of its regions.

use super::work::{Place, RequestId, Work};

/// What sets one request of a [`Batch`] apart from the others.
#[derive(Clone, Copy, Debug, bytemuck::Zeroable)]
pub struct Offsets {
    /// The offset in this rank's region. For a [`Work::Value`], it is the value.
    pub local: u64,
    /// The offset in the peer's region.
    pub remote: u64,
}

/// Consecutive requests of one lane that differ only in their [`Offsets`].
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    pub first_id: RequestId,
    /// The last request, which the others are like. It is a `Write`, a `Read` or a `Value`.
    pub work: Work,
    /// One entry for each request. There are from one to [`Batch::MAX_LEN`].
    pub offsets: &'a [Offsets],
}

impl Batch<'_> {
    /// The most requests in a batch.
    pub const MAX_LEN: usize = 64;

    /// The id of the request at `position`.
    #[inline(always)]
    pub fn id(&self, position: usize) -> RequestId {
        RequestId(self.first_id.0.wrapping_add((position as u64) << 32))
    }

    #[inline(always)]
    pub fn last_id(&self) -> RequestId {
        self.id(self.offsets.len() - 1)
    }

    /// The requests, in order.
    #[inline(always)]
    pub fn requests(&self) -> impl Iterator<Item = (RequestId, Work)> {
        let positions = self.offsets.iter().enumerate();
        positions.map(|(position, &offsets)| (self.id(position), self.work_at(offsets)))
    }

    #[inline(always)]
    fn work_at(&self, offsets: Offsets) -> Work {
        let local = |place| Place { offset: offsets.local, ..place };
        let remote = |place| Place { offset: offsets.remote, ..place };
        match self.work {
            Work::Write { from, to, len } => Work::Write { from: local(from), to: remote(to), len },
            Work::Read { from, to, len } => Work::Read { from: remote(from), to: local(to), len },
            Work::Value { to, len, is_packet, .. } => {
                Work::Value { value: offsets.local, to: remote(to), len, is_packet }
            }
            other => other,
        }
    }
}
