//! The two ways to name an InfiniBand partition.

/// An InfiniBand partition, as a setting names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partition {
    /// The partition key itself, as `GIN_IB_PKEY` gives it.
    Key(u16),
    /// A place in the port's table of keys, as `NCCL_IB_PKEY` gives it.
    Index(u16),
}

impl From<u16> for Partition {
    fn from(key: u16) -> Self {
        Self::Key(key)
    }
}

impl Partition {
    /// Refuses the two invalid keys. People who are used to NCCL write 0 for the default partition.
    pub(super) fn check(&self) -> Result<(), String> {
        match self {
            Self::Key(0 | 0x8000) => Err(
                "which is no partition; it takes the key itself, such as 0xffff for the default \
                 one, and not an index as NCCL_IB_PKEY does"
                    .into(),
            ),
            _ => Ok(()),
        }
    }
}
