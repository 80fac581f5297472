//! The parts that need no GPU.

mod child;
mod collectives;
mod crossings;
#[cfg(feature = "verbs")]
mod doorbells;
mod engine;
mod guest;
mod idle;
mod perftest;
mod set_up;
#[cfg(feature = "verbs")]
mod spy;
mod targets;

pub use targets::TARGETS;

use crate::part::Part;

pub const PARTS: &[Part] = &[
    #[cfg(feature = "verbs")]
    Part { name: "doorbells", measure: doorbells::measure },
    #[cfg(not(feature = "verbs"))]
    Part { name: "doorbells", measure: |_| Err(guest::needs_verbs()) },
    Part { name: "perftest", measure: perftest::measure },
    Part { name: "many-peers", measure: engine::measure },
    Part { name: "moe-crossings", measure: crossings::measure },
    Part { name: "cpu-collectives", measure: collectives::measure },
    Part { name: "open-mpi", measure: collectives::measure_open_mpi },
    Part { name: "idle", measure: idle::measure },
    Part { name: "set-up", measure: set_up::measure },
];
