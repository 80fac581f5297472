//! A list of messages whose decoding takes bounded memory.

use gin_device::abi::MAX_RANKS;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use std::fmt;

/// A list of at most one message for each possible rank. It is encoded as a plain list.
///
/// An empty message takes one byte on the wire and 24 in memory. Without the limit, a frame of zeros
/// would take 24 times its length.
#[derive(Clone, Serialize)]
pub struct MessageList(pub Vec<Vec<u8>>);

impl<'de> Deserialize<'de> for MessageList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for MessageList {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "at most {MAX_RANKS} messages")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(part) = list.next_element()? {
            if self.0.len() == MAX_RANKS {
                return Err(A::Error::invalid_length(MAX_RANKS + 1, &self));
            }
            self.0.push(part);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_job_fits_and_no_more() {
        let decode = |count| {
            let bytes = postcard::to_stdvec(&MessageList(vec![vec![7]; count])).unwrap();
            postcard::from_bytes::<MessageList>(&bytes).ok().map(|parts| parts.0)
        };
        assert_eq!(decode(MAX_RANKS), Some(vec![vec![7]; MAX_RANKS]));
        assert_eq!(decode(MAX_RANKS + 1), None);
    }
}
