//! The range of each setting.

use super::{Config, ProxyCpus};
use crate::error::{Result, fail};
use gin_device::abi::MAX_SIGNALS;
use rustix::fs::{Access, access};
use std::io;
use std::path::Path;
use std::time::Duration;

impl Config {
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        for (name, value, least, most) in [
            ("GIN_PRETEND_NODE_SIZE", self.pretend_node_size.unwrap_or(1), 1, 1 << 16),
            ("GIN_CONTEXTS", self.contexts, 1, 256),
            ("GIN_SIGNALS", self.signals, 1, MAX_SIGNALS),
            ("GIN_RING_DEPTH", self.ring_depth, 2, 1 << 22),
            ("GIN_QUEUE_DEPTH", self.queue_depth, 1, 1 << 14),
            ("GIN_MAX_MESSAGE", self.max_message, 8, 1 << 30),
            ("GIN_PROXY_THREADS", self.proxy_threads, 1, 256),
            ("GIN_TCP_SOCKETS", self.tcp_sockets, 1, 16),
            ("GIN_IB_GID_INDEX", self.ib_gid_index.unwrap_or(0), 0, 255),
            ("GIN_IB_TC", self.ib_tc, 0, 255),
            ("GIN_IB_SL", self.ib_sl, 0, 15),
            ("GIN_IB_TIMEOUT", self.ib_timeout, 0, 31),
            ("GIN_IB_RETRIES", self.ib_retries, 0, 7),
        ] {
            if !(least..=most).contains(&value) {
                let name = self.source_of(name);
                fail!(InvalidInput, "{name} is {value}, but it takes {least} to {most}");
            }
        }
        if !self.ring_depth.is_power_of_two() {
            fail!(
                InvalidInput,
                "GIN_RING_DEPTH is {}, but it takes a power of two",
                self.ring_depth
            );
        }
        if !(Duration::from_millis(1)..=Duration::from_secs(365 * 86_400)).contains(&self.timeout) {
            fail!(InvalidInput, "GIN_TIMEOUT is {:?}, but it takes 1ms to 365days", self.timeout);
        }
        if !(Duration::from_millis(200)..=Duration::from_secs(365 * 86_400))
            .contains(&self.silence_limit())
        {
            fail!(
                InvalidInput,
                "GIN_PEER_TIMEOUT is {:?}, but it takes 200ms to 365days",
                self.silence_limit()
            );
        }
        if !self.proxy_cpus.is_valid() {
            let cpus = &self.proxy_cpus;
            let accepts = ProxyCpus::accepts();
            fail!(InvalidInput, "GIN_PROXY_CPUS is {cpus:?}, but it takes {accepts}");
        }
        if let Some(key @ (0 | 0x8000)) = self.ib_pkey {
            fail!(
                InvalidInput,
                "GIN_IB_PKEY is {key:#x}, which is no partition; it takes the key itself, such as \
                 0xffff for the default one, and not an index as NCCL_IB_PKEY does"
            );
        }
        self.dump_dir.as_deref().map_or(Ok(()), check_dump_dir)
    }
}

/// Now, because the moment of a failure is too late to learn that its dump is lost.
fn check_dump_dir(folder: &Path) -> Result<()> {
    let usable = std::path::absolute(folder).and_then(|folder| {
        let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
        if !existing.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        Ok(access(existing, Access::WRITE_OK | Access::EXEC_OK)?)
    });
    usable.or_else(|why| {
        fail!(
            InvalidInput,
            "GIN_DUMP_DIR is `{}`, which cannot take files: {why}",
            folder.display()
        )
    })
}
