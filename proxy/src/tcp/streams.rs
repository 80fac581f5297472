//! The staging agent's streams over TCP: every peer's sockets, behind one epoll instance.

use super::splicer::Splicer;
use super::stripes::Stripes;
use crate::error::ErrorStatus;
use crate::error::SetupError;
use crate::staging::Streams;
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The most events that one `epoll_wait` returns.
const EVENTS: usize = 256;
/// The capacity of a rank's stream to itself.
const LOOP_BYTES: usize = 512 << 10;

/// One agent's TCP streams to all its peers.
pub struct TcpStreams {
    rank: usize,
    /// `None` if there is no socket. An event's data is `peer << 8 | socket`.
    epoll: Option<OwnedFd>,
    events: Vec<epoll::Event>,
    peers: Vec<Option<Stripes>>,
    splicer: Splicer,
    /// What this rank has sent itself, which needs no socket.
    looped: VecDeque<u8>,
}

// SAFETY: the events' data is always a number, and never the pointer that it can also be.
unsafe impl Send for TcpStreams {}

impl TcpStreams {
    /// `sockets` has each peer's sockets, connected and non-blocking.
    pub fn new(rank: usize, sockets: Vec<Vec<TcpStream>>) -> Result<Self, SetupError> {
        let watch_all = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for (peer, sockets) in sockets.iter().enumerate() {
                for (index, socket) in sockets.iter().enumerate() {
                    let data = epoll::EventData::new_u64((peer << 8 | index) as u64);
                    epoll::add(&epoll, socket, data, epoll::EventFlags::IN)?;
                }
            }
            rustix::io::Result::Ok(epoll)
        };
        let epoll = sockets.iter().any(|each| !each.is_empty()).then(watch_all).transpose();
        let epoll = epoll.map_err(SetupError::during("watching the sockets with epoll"))?;
        let stripes = |each: Vec<_>| (!each.is_empty()).then(|| Stripes::new(each));
        let peers = sockets.into_iter().map(stripes).collect();
        Ok(Self {
            rank,
            epoll,
            events: Vec::with_capacity(EVENTS),
            peers,
            splicer: Splicer::default(),
            looped: VecDeque::new(),
        })
    }

    /// A descriptor that is readable while any socket is.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.epoll.as_ref().map(AsFd::as_fd)
    }

    fn stripes(&mut self, peer: usize) -> Option<&mut Stripes> {
        self.peers.get_mut(peer)?.as_mut()
    }
}

impl Streams for TcpStreams {
    fn reaches(&self, peer: usize) -> bool {
        peer == self.rank || self.peers.get(peer).is_some_and(Option::is_some)
    }

    fn readable(&mut self, peers: &mut Vec<usize>) {
        if !self.looped.is_empty() {
            peers.push(self.rank);
        }
        let Some(epoll) = &self.epoll else { return };
        // It fails only when interrupted, and the next step asks again.
        let _ = epoll::wait(epoll, spare_capacity(&mut self.events), Some(&Timespec::default()));
        while let Some(event) = self.events.pop() {
            let peer = event.data.u64() as usize >> 8;
            let socket = event.data.u64() as u8;
            if self.stripes(peer).is_some_and(|stripes| stripes.note_ready(socket.into())) {
                peers.push(peer);
            }
        }
    }

    fn read(&mut self, peer: usize, to: &mut [IoSliceMut]) -> Result<usize, ErrorStatus> {
        if peer == self.rank {
            return Ok(self.looped.read_vectored(to).unwrap_or(0));
        }
        self.stripes(peer).map_or(Ok(0), |stripes| stripes.read(to))
    }

    fn write(&mut self, peer: usize, from: &[IoSlice]) -> usize {
        if peer != self.rank {
            return self.stripes(peer).map_or(0, |stripes| stripes.write(from));
        }
        let before = self.looped.len();
        for slice in from {
            self.looped.extend(&slice[..slice.len().min(LOOP_BYTES - self.looped.len())]);
        }
        self.looped.len() - before
    }

    fn splice(&mut self, peer: usize, from: &[u8]) -> usize {
        match self.peers.get_mut(peer) {
            Some(Some(stripes)) if peer != self.rank => self.splicer.write(peer, stripes, from),
            _ => self.write(peer, &[IoSlice::new(from)]),
        }
    }

    fn close(&mut self, peer: usize) {
        self.splicer.close(peer);
        if peer == self.rank {
            self.looped.clear();
        } else if let Some(stripes) = self.peers.get_mut(peer) {
            *stripes = None;
        }
    }

    fn is_flushed(&self) -> bool {
        self.peers.iter().flatten().all(Stripes::can_close)
    }
}
