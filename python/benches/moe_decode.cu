// The kernels with which the DeepEP peer times its rounds, as C functions for moe_decode.py.
constexpr int HIDDEN = 7168;

#include "../../benches/peers/moe.cuh"

extern "C" {

size_t stopwatch_words() { return sizeof(Stopwatch) / sizeof(u64); }

void queue_start_lap(Stopwatch *all, int rank, int ranks, cudaStream_t stream) {
    start_lap<<<1, 32, 0, stream>>>(all, rank, ranks);
}

// DeepEP's laps end with a plain launch. Those of `gin bench` end with a programmatic dependent, which starts sooner.
void queue_end_lap(Stopwatch *all, int rank, int is_dependent, cudaStream_t stream) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = is_dependent;
    cudaLaunchConfig_t config{1, 1, 0, stream, &attribute, 1};
    CHECK(cudaLaunchKernelEx(&config, end_lap, all + rank));
}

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
