//! The service kernel, which carries out the entries of its GPU's inbox.
//!
//! It waits for nothing and ends soon, so that it never holds up a synchronisation of the device for
//! long. The host launches it again while there is work.

/// The entry's name. It takes an `InboxView`.
pub const ENTRY: &str = "gin_serve_inbox";
/// Eight would fill a PCIe link. A copy within the GPU or over NVLink needs more loads in flight.
pub const BLOCKS: u32 = 24;
pub const THREADS: u32 = 256;
/// Room for the entry that each lane of a warp claims, and for the first one's ticket.
pub const SHARED_BYTES: u32 = 32 * 16 + 8;

#[cfg(target_arch = "nvptx64")]
mod entry;
#[cfg(target_arch = "nvptx64")]
mod shares;
