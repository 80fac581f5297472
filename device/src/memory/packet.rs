//! The element of the low-latency protocol.

use bytemuck::{Pod, Zeroable};

/// Four bytes of data and a flag, which arrive in one piece.
///
/// The receiver knows a fresh packet by its flag, so each use of a place needs a flag that differs
/// from the last, such as the round's number. The sender must know that the last one has been read.
/// A packet covers nothing but itself. [`Gin::put_value`](crate::Gin::put_value) sends a single one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Packet(pub(crate) u64);

// SAFETY: a transparent integer.
unsafe impl Zeroable for Packet {}
// SAFETY: a transparent integer.
unsafe impl Pod for Packet {}

impl Packet {
    /// `flag` is not zero, which is what a fresh window holds.
    #[inline(always)]
    pub const fn new(data: u32, flag: u32) -> Self {
        Self(data as u64 | (flag as u64) << 32)
    }

    /// The data.
    #[inline(always)]
    pub const fn data(self) -> u32 {
        self.0 as u32
    }

    /// The flag.
    #[inline(always)]
    pub const fn flag(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// Two packets that are stored or loaded with one instruction. Each still arrives by itself.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct PacketPair(pub [Packet; 2]);

// SAFETY: two integers, with no padding.
unsafe impl Zeroable for PacketPair {}
// SAFETY: two integers, with no padding.
unsafe impl Pod for PacketPair {}
