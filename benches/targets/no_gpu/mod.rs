//! What needs no GPU.

mod child;
#[cfg(feature = "verbs")]
mod doorbells;
mod guest;
mod idle;
mod peers;
mod perftest;
mod ring;
mod set_up;
#[cfg(feature = "verbs")]
mod spy;
mod targets;

pub use targets::TARGETS;

use crate::sample::Part;

pub const PARTS: &[Part] = &[
    #[cfg(feature = "verbs")]
    Part { name: "doorbells", measure: doorbells::measure },
    #[cfg(not(feature = "verbs"))]
    Part { name: "doorbells", measure: |_| Err(guest::needs_verbs()) },
    Part { name: "perftest", measure: perftest::measure },
    Part { name: "many-peers", measure: peers::measure },
    Part { name: "idle", measure: idle::measure },
    Part { name: "set-up", measure: set_up::measure },
];
