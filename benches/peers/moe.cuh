// The kernels around a timed MoE round: its stopwatch, its tokens, its stand-in experts and its check.
// deepep.cu and python/benches/moe_decode.cu share them. The includer defines HIDDEN.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "common.cuh"

using Bf16 = __nv_bfloat16;

constexpr int TOPK = 8, SCALES = HIDDEN / 128, WARMUP = 10, ROUNDS = WARMUP + 100;

struct Shape {
    int ranks, experts, tokens;

    // DeepEP wants a multiple of four rows for each expert.
    __host__ __device__ int most_tokens() const { return (tokens + 1) / 2 * 2; }
    __host__ __device__ int rows_per_expert() const { return ranks * most_tokens(); }
    __host__ __device__ int local_experts() const { return experts / ranks; }
};

// The two kernels of ptx/kernels/src/stopwatch.rs. A rank's `arrivals` have a word for each rank.
struct Stopwatch {
    u64 started, laps, times[2 * ROUNDS], arrivals[32];
};

__global__ void start_lap(Stopwatch *all, int rank, int ranks) {
    Stopwatch &own = all[rank];
    u64 lap = own.laps;
    if (threadIdx.x < ranks) {
        atomicAdd_system(&all[threadIdx.x].arrivals[rank], 1);
        gpu_wait([&] { return *(volatile u64 *)&own.arrivals[threadIdx.x] > lap; });
    }
    __syncwarp();
    if (threadIdx.x == 0) own.started = gpu_ns();
}

__global__ void end_lap(Stopwatch *own) {
    // This does nothing unless the kernel is launched as a programmatic dependent.
    asm volatile("griddepcontrol.wait;" ::: "memory");
    u64 now = gpu_ns();
    own->times[own->laps++] = now - own->started;
}

// One rank's tensors.
struct Layer {
    Bf16 *tokens, *outputs, *sums;
    int64_t *ids;
    float *weights, *scales;
    __nv_fp8_e4m3 *received;
    int *sources, *counts, *workspace;
    int64_t *ranges;
};

__device__ inline float gain(int expert) { return 1 + expert % 5; }

// Small integers, with a 7 in each group of 128, are exact in FP8.
__global__ void make_tokens(Layer layer, Shape shape, u64 seed) {
    for (size_t i = grid_thread(); i < size_t(shape.tokens) * HIDDEN; i += grid_threads()) {
        layer.tokens[i] = i % 128 ? float((pattern(pattern(i + (seed << 32)) >> 32) >> 32) % 15) - 7 : 7;
    }
}

// The stand-in experts. DeepEP stores each expert's scales by column.
__global__ void apply_gains(Layer layer, Shape shape, int first) {
    size_t rows = shape.rows_per_expert();
    for (int expert = 0; expert < shape.local_experts(); expert++) {
        for (int row = blockIdx.x; row < layer.counts[expert]; row += gridDim.x) {
            for (int channel = threadIdx.x; channel < HIDDEN; channel += blockDim.x) {
                size_t at = (expert * rows + row) * HIDDEN + channel;
                float scale = layer.scales[(expert * SCALES + channel / 128) * rows + row];
                layer.outputs[at] = float(layer.received[at]) * scale * gain(first + expert);
            }
        }
    }
}

__global__ void check_sums(Layer layer, Shape shape) {
    for (size_t i = grid_thread(); i < size_t(shape.tokens) * HIDDEN; i += grid_threads()) {
        float factor = 0;
        for (size_t choice = i / HIDDEN * TOPK; choice < (i / HIDDEN + 1) * TOPK; choice++) {
            factor += gain(layer.ids[choice]) * layer.weights[choice];
        }
        float expected = float(layer.tokens[i]) * factor;
        if (!(fabsf(float(layer.sums[i]) - expected) <= fabsf(expected) / 80)) wrong_data = true;
    }
}
