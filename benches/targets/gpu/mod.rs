//! The parts that need a GPU: gin-rt's own, the peer libraries', and the floors that the bare hardware
//! sets.

mod config;
mod discard_fabric;
mod gin_bench;
mod host_time;
mod moe;
mod mps;
mod peers;
mod ring_rate;
mod rows;
mod runs;
mod targets;
mod word_latency;

pub use config::gpu_name;
pub use mps::stop as stop_mps;
pub use targets::TARGETS;

use crate::part::Part;

/// Those whose ranks are processes come last, so that the others run before there is an MPS daemon.
pub const PARTS: &[Part] = &[
    Part { name: "floors", measure: |settings| peers::measure(settings, "floors") },
    Part { name: "nccl-queue", measure: |settings| peers::measure(settings, "nccl-queue") },
    Part { name: "ring", measure: ring_rate::measure },
    Part { name: "proxy-latency", measure: word_latency::through_proxies },
    Part { name: "gpu-windows", measure: gin_bench::gpu_windows },
    Part { name: "rows", measure: rows::measure },
    Part { name: "packets", measure: word_latency::packets },
    Part { name: "host-time", measure: host_time::measure },
    Part { name: "deepep", measure: moe::deepep },
    Part { name: "moe-decode", measure: moe::decode },
    Part { name: "moe-prefill", measure: moe::prefill },
    Part { name: "moe-sweep", measure: moe::sweep },
    Part {
        name: "nvshmem-pair",
        measure: |settings| peers::measure_processes(settings, "nvshmem-pair"),
    },
    Part { name: "direct", measure: gin_bench::direct },
    Part {
        name: "nccl-sockets",
        measure: |settings| peers::measure_processes(settings, "nccl-sockets"),
    },
    Part { name: "tcp", measure: gin_bench::tcp },
    Part {
        name: "nvshmem-collectives",
        measure: |settings| peers::measure_processes(settings, "nvshmem-collectives"),
    },
    Part {
        name: "torch-allreduce",
        measure: |settings| peers::measure_processes(settings, "torch-allreduce"),
    },
    Part { name: "collectives", measure: gin_bench::collectives },
    Part { name: "alltoallv", measure: gin_bench::alltoallv },
];
