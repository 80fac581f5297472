//! The work requests that wait to be posted, in a linked list for each lane.

use super::connection::Connection;
use super::work_request::{WorkRequest, WrId};
use crate::error::Status;
use std::ptr;

/// How many work requests can wait.
const CAPACITY: usize = 512;

/// One lane's list: the positions in [`Chains`] of its first and last request. It must not be kept
/// past `Chains::clear`.
pub struct Chain {
    first: usize,
    last: usize,
}

/// The storage of all of a transport's chains.
pub struct Chains {
    /// It never grows, because work requests point into it.
    requests: Box<[WorkRequest]>,
    /// How many of `requests` are in use.
    len: usize,
    /// The lanes that have started a chain.
    pub lanes: Vec<usize>,
}

impl Default for Chains {
    fn default() -> Self {
        let requests = vec![WorkRequest::default(); CAPACITY].into();
        Self { requests, len: 0, lanes: Vec::with_capacity(CAPACITY) }
    }
}

impl Chains {
    /// How many more requests fit.
    #[inline(always)]
    pub fn room(&self) -> usize {
        CAPACITY - self.len
    }

    /// Appends a request to `chain`, which is that of the lane at `index`. There must be room.
    #[inline(always)]
    pub fn append(&mut self, index: usize, chain: &mut Option<Chain>, request: WorkRequest) {
        assert!(self.len < CAPACITY);
        let requests = self.requests.as_mut_ptr();
        let position = self.len;
        self.len += 1;
        // SAFETY: both positions are below `CAPACITY`, and only raw pointers reach the array.
        unsafe {
            let previous = chain.as_ref().map_or(ptr::null_mut(), |chain| requests.add(chain.last));
            requests.add(position).write(request);
            WorkRequest::link(requests.add(position), previous);
        }
        match chain {
            Some(chain) => chain.last = position,
            None => {
                *chain = Some(Chain { first: position, last: position });
                self.lanes.push(index);
            }
        }
    }

    /// Posts a chain with one doorbell. An error names the request that was refused.
    #[inline]
    pub fn post(&mut self, chain: Chain, connection: &Connection) -> Result<(), (WrId, Status)> {
        let requests = self.requests.as_mut_ptr();
        // SAFETY: `append` has linked the requests from `first` to `last`.
        unsafe {
            WorkRequest::post(connection, requests.add(chain.first), requests.add(chain.last))
        }
    }

    /// Frees the storage of all chains.
    #[inline]
    pub fn clear(&mut self) {
        self.lanes.clear();
        self.len = 0;
    }
}
