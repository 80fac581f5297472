//! Descriptions of the calls that a kernel makes: which call, where in the source, and with which
//! arguments. Faults and the CPU backend's checks are built on them.

use core::panic::Location;

/// Defines an enum that is stored as one byte. `from_byte` maps an unknown byte to the `else`
/// variant.
macro_rules! byte_enum {
    ($(#[$meta:meta])* $vis:vis enum $name:ident { $($(#[$doc:meta])* $variant:ident = $byte:literal,)+ } else $unknown:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        $vis enum $name { $($(#[$doc])* $variant = $byte,)+ }

        impl $name {
            #[inline(always)]
            pub(crate) fn from_byte(byte: u8) -> Self {
                match byte { $($byte => Self::$variant,)+ _ => Self::$unknown }
            }
        }
    };
}

pub(crate) use byte_enum;

byte_enum! {
    /// The API call that a fault or a group check refers to.
    pub(crate) enum Call {
        Kernel = 0,
        Put = 1,
        PutValue = 2,
        Get = 3,
        Signal = 4,
        Wait = 5,
        ReadSignal = 6,
        Flush = 7,
        Sync = 8,
        GridSync = 9,
        Access = 10,
        Slice = 11,
        Context = 12,
        Quiet = 13,
        Barrier = 14,
        WaitCounter = 15,
        WaitWord = 16,
        WaitPacket = 17,
        Counter = 18,
        Reset = 19,
        Team = 20,
        View = 21,
        Copy = 22,
        Shuffle = 23,
        /// The destination of one row of a strided or indexed put.
        PutRowTo = 24,
        PutRowFrom = 25,
        GetRowTo = 26,
        GetRowFrom = 27,
    } else Kernel
}

byte_enum! {
    /// An argument of a group call, or a part of one, that all members must give alike.
    pub(crate) enum Argument {
        Peer = 0,
        Sender = 1,
        /// The destination's window, or its address if it is a buffer.
        To = 2,
        ToOffset = 3,
        ToLen = 4,
        ToStride = 5,
        /// The source's window, or its address if it is a buffer.
        From = 6,
        FromOffset = 7,
        FromStride = 9,
        Outbox = 10,
        Bytes = 11,
        Value = 12,
        Signal = 13,
        SignalWindow = 14,
        Amount = 15,
        Weak = 16,
        Count = 17,
        Context = 18,
        Counter = 19,
        Flag = 20,
        Rows = 21,
        RowLen = 22,
        Team = 23,
        Word = 24,
        Pending = 25,
        Root = 26,
    } else Peer
}

impl Call {
    /// Pairs this call with the line of the kernel that made it.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn here(self) -> CallSite {
        CallSite { call: self, location: Location::caller() }
    }
}

/// An API call and the source line that made it. It is a constant wherever the call is inlined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallSite {
    call: Call,
    location: &'static Location<'static>,
}

impl CallSite {
    #[inline(always)]
    pub(crate) fn line(self) -> &'static Location<'static> {
        self.location
    }

    #[inline(always)]
    pub(crate) fn call(self) -> Call {
        self.call
    }

    /// The same place, for a fault that concerns one part of the call.
    #[inline(always)]
    pub(crate) fn as_call(self, call: Call) -> Self {
        Self { call, ..self }
    }
}

/// The most arguments that any call lists, which is the number of a `put_signal`.
const MAX_ARGUMENTS: usize = 12;

/// One member's description of a group call: its place in the source, and the arguments that all
/// members must agree on.
#[derive(Clone, Copy, Debug)]
pub struct GroupCall {
    pub(crate) site: CallSite,
    of_block: bool,
    pub(crate) len: usize,
    pub(crate) arguments: [Argument; MAX_ARGUMENTS],
    pub(crate) values: [u64; MAX_ARGUMENTS],
}

impl GroupCall {
    #[cfg(not(target_arch = "nvptx64"))]
    pub(crate) fn new(site: CallSite, of_block: bool) -> Self {
        let arguments = [Argument::Peer; MAX_ARGUMENTS];
        Self { site, of_block, len: 0, arguments, values: [0; MAX_ARGUMENTS] }
    }

    /// Adds an argument.
    pub(crate) fn with(&mut self, argument: Argument, value: u64) -> &mut Self {
        self.arguments[self.len] = argument;
        self.values[self.len] = value;
        self.len += 1;
        self
    }

    /// Whether the group is a block, and not a warp.
    pub fn is_of_block(&self) -> bool {
        self.of_block
    }

    /// Whether it is a warp's shuffle or ballot, which orders no accesses to memory.
    pub fn is_shuffle(&self) -> bool {
        self.site.call() == Call::Shuffle
    }

    /// Its place in the kernel's source.
    pub fn line(&self) -> &'static Location<'static> {
        self.site.line()
    }
}
