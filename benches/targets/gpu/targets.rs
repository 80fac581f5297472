//! The targets on one GPU.

use crate::target::Bound::{AtLeast, AtMost};
use crate::target::Target;

pub const TARGETS: &[Target] = &[
    Target::new(
        "Like puts through ring and engine, one proxy thread",
        "gin.ring.1",
        AtLeast(100.0),
    ),
    Target::new("The same, beside NCCL's proxy queue", "gin.ring.1", AtLeast(6.0))
        .relative_to("nccl.queue.best"),
    Target::new("Four proxy threads, beside one", "gin.ring.4", AtLeast(3.0))
        .relative_to("gin.ring.1")
        .or_else(
            &Target::new("Four proxy threads, beside four bare rings", "gin.ring.4", AtLeast(0.8))
                .relative_to("bare.ring.4"),
        ),
    Target::new("Posts from one GPU thread, beside NCCL's", "gin.ring.one_thread", AtLeast(3.0))
        .relative_to("nccl.queue.one_thread"),
    Target::new(
        "Round trip through the proxies, beside the floor",
        "gin.proxy.round_trip",
        AtMost(1.15),
    )
    .relative_to("bare.round_trip"),
    Target::new(
        "The same, when each side first writes its word",
        "gin.proxy.round_trip_writing",
        AtMost(1.15),
    )
    .relative_to("bare.round_trip_writing"),
    Target::new("Its p99, beside its p50", "gin.proxy.round_trip_p99", AtMost(1.5))
        .relative_to("gin.proxy.round_trip"),
    Target::new(
        "While another context streams, beside unloaded",
        "gin.proxy.round_trip_loaded",
        AtMost(2.0),
    )
    .relative_to("gin.proxy.round_trip"),
    Target::new("Get, flush and read, beside the floor", "gin.proxy.get", AtMost(1.3))
        .relative_to("bare.one_way"),
    Target::new(
        "GPU windows, 4 KiB one way, beside a bare copy and flag",
        "gin.shm.one_way",
        AtMost(1.15),
    )
    .relative_to("bare.copy_flag"),
    Target::new("GPU windows, 7 KiB puts, beside a copy call each", "gin.shm.rows", AtLeast(4.0))
        .relative_to("bare.copy_calls"),
    Target::new(
        "Direct round trip up to 64 KiB, beside NVSHMEM",
        "gin.direct.round_trip",
        AtMost(0.8),
    )
    .relative_to("nvshmem.round_trip")
    .between_bytes(8, 64 << 10),
    Target::new(
        "Direct packet round trip, beside the same",
        "gin.direct.packet_trip",
        AtMost(0.35),
    )
    .relative_to("nvshmem.round_trip"),
    Target::new("Direct bandwidth, beside NVSHMEM", "gin.direct.bandwidth", AtLeast(1.0))
        .relative_to("nvshmem.bandwidth")
        .or_else(
            &Target::new(
                "Direct bandwidth, beside a plain copy",
                "gin.direct.bandwidth",
                AtLeast(0.97),
            )
            .relative_to("bare.bandwidth"),
        ),
    Target::new(
        "Direct 7 KiB puts by warps on 8 SMs, beside NVSHMEM",
        "gin.direct.rows.8",
        AtLeast(1.0),
    )
    .relative_to("nvshmem.rows.8")
    .or_else(
        &Target::new(
            "Direct 7 KiB puts by warps on 8 SMs, beside a plain copy",
            "gin.direct.rows.8",
            AtLeast(0.97),
        )
        .relative_to("bare.rows.8"),
    ),
    Target::new("On 16 SMs, beside NVSHMEM", "gin.direct.rows.16", AtLeast(1.0))
        .relative_to("nvshmem.rows.16")
        .or_else(
            &Target::new("On 16 SMs, beside a plain copy", "gin.direct.rows.16", AtLeast(0.97))
                .relative_to("bare.rows.16"),
        ),
    Target::new(
        "Loopback TCP round trip, beside NCCL's sockets",
        "gin.tcp.round_trip",
        AtMost(0.5),
    )
    .relative_to("nccl.sockets.round_trip")
    .at_bytes(8),
    Target::new(
        "Its bandwidth at 1 MiB, with four proxy threads",
        "gin.tcp.bandwidth",
        AtLeast(1.5),
    )
    .relative_to("nccl.sockets.bandwidth")
    .at_bytes(1 << 20),
    Target::new(
        "MoE decode dispatch and in-place combine, beside DeepEP",
        "gin.moe.decode.step_in_place",
        AtMost(0.45),
    )
    .relative_to("deepep.step"),
    Target::new(
        "The same from a buffer that peers cannot read",
        "gin.moe.decode.step",
        AtMost(0.75),
    )
    .relative_to("deepep.step"),
    Target::new(
        "MoE prefill dispatch, beside the copy floor",
        "gin.moe.prefill.dispatch",
        AtMost(1.15),
    )
    .relative_to("bare.moe.prefill.dispatch"),
    Target::new(
        "MoE prefill combine, beside a floor that pushes every output",
        "gin.moe.prefill.combine",
        AtMost(1.15),
    )
    .relative_to("bare.moe.prefill.combine"),
    Target::new(
        "The same in place, beside a floor with none",
        "gin.moe.prefill.in_place",
        AtMost(1.15),
    )
    .relative_to("bare.moe.prefill.in_place"),
    Target::new(
        "Allreduce up to 64 KiB, beside PyTorch's symmetric memory",
        "gin.allreduce",
        AtMost(0.6),
    )
    .relative_to("torch.allreduce")
    .between_bytes(0, 64 << 10),
    Target::new("The same above 64 KiB", "gin.allreduce", AtMost(0.9))
        .relative_to("torch.allreduce")
        .between_bytes((64 << 10) + 1, u64::MAX),
    Target::new("All-to-all, beside NVSHMEM without NCCL", "gin.alltoall", AtMost(0.5))
        .relative_to("nvshmem.alltoall"),
    Target::new("`alltoallv` of 1 KiB, beside `alltoall`", "gin.buffers.alltoallv", AtMost(1.5))
        .relative_to("gin.buffers.alltoall"),
    Target::new("Host time to queue an allreduce", "gin.host.allreduce", AtMost(5.0)),
    Target::new("The same for a MoE dispatch or combine", "gin.host.moe", AtMost(5.0)),
];
