//! Stands in for the verbs transport when the `verbs` feature is off, so that the mixed transport
//! needs no `cfg`.

use crate::error::ErrorStatus;
use crate::error::{Route, SetupError};
use crate::memory::{Allocation, Memory};
use crate::transport::{
    Batch, Completion, Failovers, LaneId, Limits, Offer, RequestId, Usage, Work,
};
use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

/// A type with no values. None of its methods can run, and an `Option` of it costs nothing.
pub enum Never {}

pub use Never as Region;
pub use Never as RegisteredMemory;
pub use Never as Verbs;
pub use Never as VerbsStreams;
pub use Never as VerbsTransport;

type Setup<T> = Result<T, SetupError>;
type Opened = Setup<(Never, Vec<Vec<u8>>)>;

macro_rules! never {
    ($(fn $name:ident($($argument:ty),*) -> $output:ty;)*) => {
        impl Never {
            $(pub fn $name(&self, $(_: $argument),*) -> $output {
                match *self {}
            })*
        }
    };
}

never! {
    fn nic(usize) -> Option<String>;
    fn failovers() -> Failovers;
    fn signal_memory() -> Memory;
    fn open_to(&[usize], &[bool]) -> Opened;
    fn connect(&mut Never, &[Vec<u8>]) -> Setup<()>;
    fn open_streams(usize, &[bool], bool) -> Opened;
    fn connect_streams(&mut Never, &[Vec<u8>]) -> Setup<()>;
    fn offer(&Arc<Allocation>, Usage) -> Setup<Offer<Arc<Never>>>;
    fn attach_some(Option<&Arc<Never>>, &[Option<&[u8]>]) -> Setup<Arc<Never>>;

    fn limits() -> Limits;
    fn set_region(u32, Option<Arc<Never>>) -> ();
    fn push(LaneId, RequestId, Work) -> ();
    fn push_batch(LaneId, &Batch) -> ();
    fn submit() -> ();
    fn poll(&mut Vec<Completion>) -> ();
    fn serve() -> bool;
    fn note_staged(LaneId, Work) -> ();
    fn abandon(LaneId) -> ();
    fn device(LaneId) -> u8;
    fn route(u8, LaneId) -> Route;

    fn route_to(usize) -> Route;
    fn reaches(usize) -> bool;
    fn readable(&mut Vec<usize>) -> ();
    fn read(usize, &mut [IoSliceMut]) -> Result<usize, ErrorStatus>;
    fn write(usize, &[IoSlice]) -> usize;
    fn close(usize) -> ();
    fn is_flushed() -> bool;
}
