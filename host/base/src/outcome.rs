//! A rank whose step failed says so in place of its message, so that no other rank waits for it.

use crate::error::{Error, ErrorKind, Result, fail};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// An error comes with its culprit.
type Outcome<T> = Result<T, (ErrorKind, String, Option<usize>)>;

pub fn pack<T: Serialize>(outcome: Result<T, &Error>) -> Result<Vec<u8>> {
    let outcome: Outcome<T> =
        outcome.map_err(|error| (error.kind(), error.to_string(), error.culprit()));
    postcard::to_stdvec(&outcome).map_err(|error| Error::new(ErrorKind::Internal, error))
}

/// Each rank's message, or the error of the lowest rank that had one.
pub fn unpack_each<T: DeserializeOwned>(messages: &[impl AsRef<[u8]>]) -> Result<Vec<T>> {
    let world = messages.len();
    messages
        .iter()
        .enumerate()
        .map(|(rank, message)| unpack(rank, world, message.as_ref()))
        .collect()
}

/// The message of one of `world` ranks, or its error.
pub fn unpack<T: DeserializeOwned>(rank: usize, world: usize, message: &[u8]) -> Result<T> {
    match postcard::from_bytes::<Outcome<T>>(message) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err((kind, why, culprit))) => {
            let culprit = culprit.filter(|&culprit| culprit < world).unwrap_or(rank);
            Err(Error::new(kind, format_args!("rank {rank} failed: {why}")).blaming(culprit))
        }
        Err(why) => fail!(Setup, "rank {rank} sent a malformed message: {why}"),
    }
}

/// Fails unless every rank has the same `what`.
pub fn agree<T: PartialEq + std::fmt::Display>(
    what: &str,
    values: impl IntoIterator<Item = T>,
) -> Result<()> {
    let mut values = values.into_iter().enumerate();
    let Some((_, first)) = values.next() else { return Ok(()) };
    match values.find(|(_, value)| *value != first) {
        Some((rank, other)) => fail!(
            Mismatch,
            "the ranks disagree on {what}: rank 0 has {first} and rank {rank} has {other}"
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_whose_step_failed_is_the_culprit_unless_it_names_another_rank() {
        let own = Error::new(ErrorKind::Setup, "it failed");
        for (error, culprit) in [(own.clone(), 1), (own.clone().blaming(2), 2), (own.blaming(3), 1)]
        {
            let messages = [Ok(()), Err(&error), Ok(())].map(|outcome| pack(outcome).unwrap());
            assert_eq!(unpack_each::<()>(&messages).unwrap_err().culprit(), Some(culprit));
        }
    }
}
