// The kernels with which the DeepEP peer times its rounds, as C functions for moe_decode.py.
constexpr int HIDDEN = 7168;

#include "../../benches/peers/moe.cuh"

extern "C" {

size_t stopwatch_words() { return sizeof(Stopwatch) / sizeof(u64); }

void queue_start_lap(Stopwatch *all, int rank, int ranks, cudaStream_t stream) {
    start_lap<<<1, 32, 0, stream>>>(all, rank, ranks);
}

void queue_end_lap(Stopwatch *all, int rank, cudaStream_t stream) { end_lap<<<1, 1, 0, stream>>>(all + rank); }

void queue_experts(__nv_fp8_e4m3 *received, float *scales, int *counts, Bf16 *outputs, int rank, int ranks,
                   int experts, int tokens, int sms, cudaStream_t stream) {
    Layer layer{};
    layer.received = received;
    layer.scales = scales;
    layer.counts = counts;
    layer.outputs = outputs;
    Shape shape{ranks, experts, tokens};
    apply_gains<<<2 * sms, 512, 0, stream>>>(layer, shape, rank * shape.local_experts());
}
}
