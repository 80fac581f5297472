//! Sharing the outcome of a collective step among ranks.
//!
//! A rank whose step has failed must not just return, or the others would wait for it until their
//! timeout. It takes part in the exchange all the same, and sends its error in place of its message.
//! Then all ranks fail at once, with the real cause.
//!
//! [`share`] and [`exchange`] do that over whatever carries bytes: the sockets to rank 0, the
//! transport's allgather, the simulator's, or the application's own.

use crate::error::{Error, ErrorKind, Result, fail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fmt::Display;

/// Collective: gives every rank what `message` makes of each rank's successful `outcome`.
///
/// `allgather` takes this rank's bytes and returns every rank's. The result has the value of
/// `outcome`, and the messages in rank order. The error is this rank's own, or else that of
/// `allgather`, or else that of the lowest rank that has one.
pub fn share<S, T: Serialize + DeserializeOwned>(
    outcome: Result<S>,
    message: impl FnOnce(&S) -> T,
    allgather: impl FnOnce(Vec<u8>) -> Result<Vec<Vec<u8>>>,
) -> Result<(S, Vec<T>)> {
    let outgoing = pack(outcome.as_ref().map(message))?;
    finish(outcome, allgather(outgoing))
}

/// As [`share`], with another message for each of the `world` ranks. `all_to_all` takes the bytes for
/// each rank and returns the bytes from each.
pub fn exchange<S, T: Serialize + DeserializeOwned>(
    outcome: Result<S>,
    world: usize,
    message: impl Fn(&S, usize) -> T,
    all_to_all: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>>,
) -> Result<(S, Vec<T>)> {
    let mut outgoing = Vec::with_capacity(world);
    for peer in 0..world {
        outgoing.push(pack(outcome.as_ref().map(|value| message(value, peer)))?);
    }
    finish(outcome, all_to_all(outgoing))
}

fn finish<S, T: DeserializeOwned>(
    outcome: Result<S>,
    incoming: Result<Vec<Vec<u8>>>,
) -> Result<(S, Vec<T>)> {
    let value = outcome?;
    let incoming = incoming?;
    let mut messages = Vec::with_capacity(incoming.len());
    for (rank, bytes) in incoming.iter().enumerate() {
        messages.push(unpack(rank, incoming.len(), bytes)?);
    }
    Ok((value, messages))
}

/// The part of an [`Error`] that is sent to other ranks.
#[derive(Serialize, Deserialize)]
struct RemoteError {
    kind: ErrorKind,
    message: String,
    culprit: Option<usize>,
}

/// The bytes that stand for a rank's message, or for its error.
pub fn pack<T: Serialize>(outcome: Result<T, &Error>) -> Result<Vec<u8>> {
    let outcome = outcome.map_err(|error| RemoteError {
        kind: error.kind(),
        message: error.to_string(),
        culprit: error.culprit(),
    });
    postcard::to_stdvec(&outcome).map_err(|error| Error::new(ErrorKind::Internal, error))
}

/// The message in the `bytes` from `rank`, or its error. That blames `rank`, unless it names another
/// of the `world` ranks as its culprit.
pub fn unpack<T: DeserializeOwned>(rank: usize, world: usize, bytes: &[u8]) -> Result<T> {
    match postcard::from_bytes::<Result<T, RemoteError>>(bytes) {
        Ok(Ok(message)) => Ok(message),
        Ok(Err(RemoteError { kind, message, culprit })) => {
            let culprit = culprit.filter(|&culprit| culprit < world).unwrap_or(rank);
            Err(Error::new(kind, format_args!("rank {rank} failed: {message}")).blaming(culprit))
        }
        Err(why) => fail!(Setup, "rank {rank} sent a malformed message: {why}"),
    }
}

/// Fails unless all `values`, one for each rank in order, are equal. `what` names them in the error.
pub fn agree<T: PartialEq + Display>(
    what: &str,
    values: impl IntoIterator<Item = T>,
) -> Result<()> {
    let mut values = values.into_iter().enumerate();
    let Some((_, first)) = values.next() else { return Ok(()) };
    for (rank, value) in values {
        check_same_as_rank_0(what, &first, rank, &value)?;
    }
    Ok(())
}

/// As [`agree`], for the value of one rank.
pub fn check_same_as_rank_0<T: PartialEq + Display>(
    what: &str,
    of_rank_0: T,
    rank: usize,
    of_rank: T,
) -> Result<()> {
    if of_rank != of_rank_0 {
        fail!(
            Mismatch,
            "the ranks disagree on {what}: rank 0 has {of_rank_0} and rank {rank} has {of_rank}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What rank 0 gets if it has `own` and ranks 1 and 2 have `others`.
    fn on_rank_0(own: Result<u8>, others: [Result<u8, &Error>; 2]) -> Result<(u8, Vec<u8>)> {
        let [second, third] = others.map(|outcome| pack(outcome).unwrap());
        share(own, |value| value * 10, |first| Ok(vec![first, second, third]))
    }

    #[test]
    fn every_ranks_message_comes_in_order() {
        assert_eq!(on_rank_0(Ok(1), [Ok(20), Ok(30)]).unwrap(), (1, vec![10, 20, 30]));
    }

    #[test]
    fn a_rank_whose_step_failed_is_the_culprit_unless_it_names_another_rank() {
        let own = Error::new(ErrorKind::Device, "it failed");
        for (error, culprit) in [(own.clone(), 1), (own.clone().blaming(2), 2), (own.blaming(3), 1)]
        {
            let heard = on_rank_0(Ok(1), [Err(&error), Ok(30)]).unwrap_err();
            assert_eq!(heard.to_string(), "rank 1 failed: it failed");
            assert_eq!((heard.kind(), heard.culprit()), (ErrorKind::Device, Some(culprit)));
        }
    }

    #[test]
    fn a_rank_whose_step_failed_still_takes_part_and_keeps_its_own_error() {
        let mut sent = Vec::new();
        let allgather = |bytes| {
            sent = bytes;
            fail!(Timeout, "the allgather failed too")
        };
        let own = Err(Error::new(ErrorKind::Setup, "no memory"));
        let error = share(own, |&value: &u8| value, allgather).unwrap_err();
        assert_eq!(error.to_string(), "no memory");
        assert_eq!(unpack::<u8>(0, 2, &sent).unwrap_err().to_string(), "rank 0 failed: no memory");
    }
}
