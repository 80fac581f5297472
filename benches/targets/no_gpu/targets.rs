//! The targets that need no GPU.

use crate::target::Bound::{self, AtLeast, AtMost};
use crate::target::Target;

/// Ten times the ranks may cost each of them ten times as much.
const LINEAR: Bound = AtMost(10.0);
/// At 8 ranks, a fixed cost could hide faster growth.
const LINEAR_STEP: Bound = AtMost(2.0);

pub const TARGETS: &[Target] = &[
    Target::new("Doorbells for 16 small puts over verbs", "gin.verbs.doorbells", AtMost(1.0)),
    Target::new("Completions for the same", "gin.verbs.completions", AtMost(1.0)),
    Target::new("Allocations in that stream", "gin.verbs.allocations", AtMost(0.0)),
    Target::new("Soft-RoCE, 64 KiB puts, beside ib_write_bw", "gin.rxe.bandwidth", AtLeast(0.9))
        .relative_to("perftest.write_bw"),
    Target::new("Soft-RoCE, 8-byte get, beside ib_read_lat", "gin.rxe.get", AtMost(1.3))
        .relative_to("perftest.read_lat"),
    Target::new(
        "The same, when ib_read_lat has a busy thread beside it",
        "gin.rxe.get",
        Bound::None,
    )
    .relative_to("perftest.read_lat_crowded"),
    Target::new("A put in the engine, 1,024 peers beside 2", "gin.engine.put.1024", AtMost(1.5))
        .relative_to("gin.engine.put.2"),
    Target::new("The same with a signal", "gin.engine.put_signal.1024", AtMost(1.5))
        .relative_to("gin.engine.put_signal.2"),
    Target::new("With a signal on every other put", "gin.engine.put_unlike.1024", AtMost(1.5))
        .relative_to("gin.engine.put_unlike.2"),
    Target::new("With the peers in random order", "gin.engine.put_shuffled.1024", AtMost(1.5))
        .relative_to("gin.engine.put_shuffled.2"),
    Target::new("A put in the engine and over shm, 2 peers", "gin.engine.shm_put.2", Bound::None),
    Target::new("The same with a signal", "gin.engine.shm_put_signal.2", Bound::None),
    Target::new(
        "Allreduce on the CPU from 1 MiB, at its worst size, beside Open MPI",
        "gin.cpu.allreduce",
        AtMost(2.0),
    )
    .relative_to("mpi.allreduce")
    .between_bytes(1 << 20, u64::MAX),
    Target::new("The same in BF16, beside Open MPI's FP32", "gin.cpu.allreduce_bf16", Bound::None)
        .relative_to("mpi.allreduce")
        .between_bytes(1 << 20, u64::MAX),
    Target::new("All-to-all, likewise", "gin.cpu.alltoall", AtMost(2.0))
        .relative_to("mpi.alltoall")
        .between_bytes(1 << 20, u64::MAX),
    Target::new("Allreduce of 8 bytes on the CPU", "gin.cpu.allreduce", AtMost(10.0)).at_bytes(8),
    Target::new("All-to-all, likewise", "gin.cpu.alltoall", AtMost(10.0)).at_bytes(8),
    Target::new("An idle proxy's share of a core, shm", "gin.idle.shm", AtMost(1.0)),
    Target::new("The same, tcp", "gin.idle.tcp", AtMost(1.0)),
    Target::new("The first put after idling, p99", "gin.idle.first_put_p99", AtMost(300.0)),
    // A proxy that napped would take half of 150 µs.
    Target::new(
        "A put after a pause, while a kernel runs",
        "gin.idle.put_while_running",
        AtMost(20.0),
    ),
    Target::new(
        "Rows that cross to a rank in a dispatch with `cross_once`, beside one for each token",
        "gin.moe.crossings.once",
        AtMost(1.0),
    )
    .relative_to("bare.moe.crossings"),
    Target::new("The same without it", "gin.moe.crossings", Bound::None)
        .relative_to("bare.moe.crossings"),
    Target::new(
        "A rank's set-up CPU time, direct, 80 ranks beside 8",
        "gin.set_up.direct.cpu.80",
        LINEAR,
    )
    .relative_to("gin.set_up.direct.cpu.8"),
    Target::new("The same, 80 beside 40", "gin.set_up.direct.cpu.80", LINEAR_STEP)
        .relative_to("gin.set_up.direct.cpu.40"),
    Target::new("Its memory, 80 beside 8", "gin.set_up.direct.memory.80", LINEAR)
        .relative_to("gin.set_up.direct.memory.8"),
    Target::new(
        "A rank's set-up CPU time, tcp, 80 ranks beside 8",
        "gin.set_up.tcp.cpu.80",
        LINEAR,
    )
    .relative_to("gin.set_up.tcp.cpu.8"),
    Target::new("The same, 80 beside 40", "gin.set_up.tcp.cpu.80", LINEAR_STEP)
        .relative_to("gin.set_up.tcp.cpu.40"),
    Target::new("Its memory, 80 beside 8", "gin.set_up.tcp.memory.80", LINEAR)
        .relative_to("gin.set_up.tcp.memory.8"),
];
