//! The settings whose value is one of a few names.

use crate::error::{Error, Result, fail};
use std::fmt;
use std::str::FromStr;

/// Defines an enum whose variants are written in lower case in settings, flags and reports.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name { $($(#[$variant_doc])* $variant,)+ }

        impl $name {
            /// All the names, for messages.
            pub(super) fn choices() -> String {
                [$($text),+].join(" or ")
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)+ })
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match &*text.trim().to_lowercase() {
                    $($text => Ok(Self::$variant),)+
                    _ => fail!(InvalidInput, "`{text}` is not {}", Self::choices()),
                }
            }
        }
    };
}

named! {
    /// What runs the kernels.
    Backend {
        /// The CPU, with each GPU thread as a coroutine.
        Cpu = "cpu",
        /// An NVIDIA GPU. It needs the `cuda` feature.
        Cuda = "cuda",
        /// The simulator, for one seed. Only `run_local` takes it.
        Sim = "sim",
    }
}

named! {
    /// What carries operations between ranks.
    Transport {
        /// For each peer: `Direct` on the same node, else `Verbs`, else `Tcp`.
        Auto = "auto",
        /// The kernel copies by itself to ranks on its node.
        Direct = "direct",
        /// The proxy copies between the memory of ranks on one node.
        Shm = "shm",
        /// InfiniBand or RoCE. It needs the `verbs` feature.
        Verbs = "verbs",
        /// The proxy sends over TCP sockets, for hosts without RDMA.
        Tcp = "tcp",
        /// The simulator's network, which only that backend has.
        Sim = "sim",
    }
}
