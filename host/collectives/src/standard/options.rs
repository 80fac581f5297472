//! The settings of a plan for the standard collectives.

/// The settings of a [`Standard`](super::Standard) plan. A team's members give the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct StandardOptions {
    pub(super) sms: Option<usize>,
    pub(super) scratch_bytes: usize,
    pub(super) low_latency_limit: Option<usize>,
}

impl Default for StandardOptions {
    fn default() -> Self {
        Self { sms: None, scratch_bytes: 32 << 20, low_latency_limit: None }
    }
}

impl StandardOptions {
    /// The most SMs that a call occupies. By default that is this rank's share of its GPU, but at
    /// most 64, or 8 if the team needs the proxy.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// The memory through which long calls pass, a part at a time: by default at most 32 MiB, and at
    /// least 1 KiB for each member. Packets take up to 128 KiB more for each SM, and half a
    /// KiB for each SM and member.
    pub fn scratch_bytes(self, bytes: usize) -> Self {
        Self { scratch_bytes: bytes, ..self }
    }

    /// The longest piece that goes by packets, in bytes. It is at most 16 KiB for each SM, divided by the team's
    /// size. That is the default if all paths are direct, and otherwise a quarter of it is.
    pub fn low_latency_limit(self, bytes: usize) -> Self {
        Self { low_latency_limit: Some(bytes), ..self }
    }
}
