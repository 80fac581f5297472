//! An allgather of serialisable values.

use crate::{Communicator, Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Collective. Returns the `value` of each rank that has one, in rank order.
pub fn gather<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    value: Option<&T>,
) -> Result<Vec<T>> {
    let malformed = |why| {
        Error::new(ErrorKind::Mismatch, format_args!("a rank's results cannot be read: {why}"))
    };
    let own = match value {
        Some(value) => serde_json::to_vec(value).map_err(malformed)?,
        None => Vec::new(),
    };
    let mut values = Vec::new();
    for bytes in comm.host_allgather(&own)? {
        if !bytes.is_empty() {
            values.push(serde_json::from_slice(&bytes).map_err(malformed)?);
        }
    }
    Ok(values)
}
