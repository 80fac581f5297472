//! Which GPU a rank takes.

use crate::error::{Result, fail};

/// Picks one of `count` GPUs: the `configured` one, else that of the thread's `current` context, else the
/// one at `local_rank` modulo their number.
pub fn choose_gpu(
    configured: Option<usize>,
    current: Option<usize>,
    local_rank: usize,
    count: usize,
) -> Result<usize> {
    match configured {
        _ if count == 0 => fail!(Device, "this process sees no GPU; check CUDA_VISIBLE_DEVICES"),
        Some(gpu) if gpu >= count => {
            fail!(InvalidInput, "GPU {gpu} was asked for (GIN_GPU), but this process sees {count}")
        }
        _ => Ok(configured.or(current).unwrap_or(local_rank % count)),
    }
}
