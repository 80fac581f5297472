// DeepEP's low-latency dispatch and combine, with ranks as streams on one GPU. The rounds, the data and the
// time stamps are those of `gin bench moe`. The kernels come from the user's copy, as of commit dd758ca.
#include <numeric>
#include <random>

#include "deepep/heaps.h"
#include "moe.cuh"
// DeepEP's declarations of its calls, and its layout of a heap.
#include "csrc/legacy/config.hpp"

namespace ep = deep_ep::legacy;

constexpr int SEND = LEGACY_LOW_LATENCY_SEND_PHASE, RECEIVE = LEGACY_LOW_LATENCY_RECV_PHASE;

// The ranks of one shape, each with its tensors, its stream, and a graph of one round.
class Ranks {
    Shape shape;
    // The phases of each of a call's launches.
    std::vector<int> launches;
    int sms;
    char *heaps;
    Stopwatch *stopwatches;
    std::vector<void *> allocations;
    std::vector<Layer> layers;
    std::vector<cudaStream_t> streams;
    std::vector<cudaGraphExec_t> graphs;
    std::mt19937_64 random;

    template <class T> void allocate(T *&memory, size_t count) {
        memory = on_gpu<T>(count);
        allocations.push_back(memory);
    }

    Layer new_layer() {
        size_t rows = size_t(shape.local_experts()) * shape.rows_per_expert();
        Layer layer;
        allocate(layer.tokens, shape.tokens * HIDDEN);
        allocate(layer.sums, shape.tokens * HIDDEN);
        allocate(layer.ids, shape.tokens * TOPK);
        allocate(layer.weights, shape.tokens * TOPK);
        allocate(layer.received, rows * HIDDEN);
        allocate(layer.scales, rows * SCALES);
        allocate(layer.outputs, rows * HIDDEN);
        allocate(layer.sources, rows);
        allocate(layer.counts, shape.local_experts());
        allocate(layer.ranges, shape.experts);
        allocate(layer.workspace, 2 * shape.experts);
        return layer;
    }

    // Calls alternate between two sets of buffers, and each call clears the flags of the other set.
    void queue_round(int rank) {
        const Layer &layer = layers[rank];
        cudaStream_t stream = streams[rank];
        ep::LowLatencyLayout layout(heaps + rank * HEAP_BYTES, shape.most_tokens(), HIDDEN, shape.ranks, shape.experts);
        if (layout.total_bytes > HEAP_BYTES) fail("this shape needs a larger heap");
        auto [even, odd] = layout.buffers;

        start_lap<<<1, 32, 0, stream>>>(stopwatches, rank, shape.ranks);
        for (int phases : launches) {
            ep::internode_ll::dispatch(layer.received, layer.scales, layer.sources, layer.ranges, layer.counts, nullptr,
                                       nullptr, nullptr, even.dispatch_rdma_recv_data_buffer,
                                       even.dispatch_rdma_recv_count_buffer, even.dispatch_rdma_send_buffer,
                                       layer.tokens, layer.ids, odd.clean_meta().first, odd.clean_meta().second,
                                       shape.tokens, HIDDEN, shape.most_tokens(), TOPK, shape.experts, rank,
                                       shape.ranks, /* FP8 */ true, /* round the scales */ false, /* UE8M0 */ false,
                                       layer.workspace, sms, stream, phases);
        }
        end_lap<<<1, 1, 0, stream>>>(stopwatches + rank);

        apply_gains<<<2 * sms, 512, 0, stream>>>(layer, shape, rank * shape.local_experts());

        start_lap<<<1, 32, 0, stream>>>(stopwatches, rank, shape.ranks);
        for (int phases : launches) {
            ep::internode_ll::combine(layer.sums, odd.combine_rdma_recv_data_buffer, odd.combine_rdma_recv_flag_buffer,
                                      odd.combine_rdma_send_buffer, layer.outputs, layer.ids, layer.weights,
                                      layer.sources, layer.ranges, nullptr, nullptr, even.clean_meta().first,
                                      even.clean_meta().second, shape.tokens, HIDDEN, shape.most_tokens(), TOPK,
                                      shape.experts, rank, shape.ranks, /* LogFMT */ false, layer.workspace, sms,
                                      stream, phases, /* zero copy */ false);
        }
        end_lap<<<1, 1, 0, stream>>>(stopwatches + rank);
    }

    // Gives a rank new tokens, each with different experts, chosen evenly at random.
    void load_batch(const Layer &layer) {
        std::vector<deep_ep::topk_idx_t> experts(shape.experts), ids;
        std::iota(experts.begin(), experts.end(), 0);
        for (int token = 0; token < shape.tokens; token++) {
            std::shuffle(experts.begin(), experts.end(), random);
            ids.insert(ids.end(), experts.begin(), experts.begin() + TOPK);
        }
        std::vector<float> weights(ids.size());
        for (float &weight : weights) weight = std::uniform_real_distribution<float>(0.5, 1.5)(random);
        CHECK(cudaMemcpy(layer.ids, ids.data(), ids.size() * sizeof ids[0], cudaMemcpyHostToDevice));
        CHECK(cudaMemcpy(layer.weights, weights.data(), weights.size() * sizeof(float), cudaMemcpyHostToDevice));
        make_tokens<<<64, 1024>>>(layer, shape, random());
    }

  public:
    Ranks(Shape shape, bool in_halves)
        : shape(shape), launches(in_halves ? std::vector{SEND, RECEIVE} : std::vector{SEND | RECEIVE}) {
        // All blocks of all ranks must be resident, so each rank is told that the GPU is only its share.
        CHECK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
        sms /= shape.ranks;
        allocate(heaps, shape.ranks * HEAP_BYTES);
        allocate(stopwatches, shape.ranks);
        for (int rank = 0; rank < shape.ranks; rank++) {
            layers.push_back(new_layer());
            streams.push_back(new_stream());
            cudaGraph_t graph;
            CHECK(cudaStreamBeginCapture(streams[rank], cudaStreamCaptureModeGlobal));
            queue_round(rank);
            CHECK(cudaStreamEndCapture(streams[rank], &graph));
            CHECK(cudaGraphInstantiate(&graphs.emplace_back(), graph));
            CHECK(cudaGraphUpload(graphs[rank], streams[rank]));
            CHECK(cudaGraphDestroy(graph));
        }
    }

    ~Ranks() {
        for (cudaGraphExec_t graph : graphs) CHECK(cudaGraphExecDestroy(graph));
        for (cudaStream_t stream : streams) CHECK(cudaStreamDestroy(stream));
        for (void *memory : allocations) CHECK(cudaFree(memory));
    }

    // The median microseconds of a dispatch and of a combine on new data. Each round counts its slowest rank.
    std::pair<double, double> run() {
        for (const Layer &layer : layers) load_batch(layer);
        clear(stopwatches, shape.ranks * sizeof(Stopwatch));
        for (int round = 0; round < ROUNDS; round++) {
            for (int rank = 0; rank < shape.ranks; rank++) CHECK(cudaGraphLaunch(graphs[rank], streams[rank]));
        }
        finish();
        for (const Layer &layer : layers) check_sums<<<64, 1024>>>(layer, shape);
        finish();

        std::vector<Stopwatch> all(shape.ranks);
        CHECK(cudaMemcpy(all.data(), stopwatches, all.size() * sizeof(Stopwatch), cudaMemcpyDeviceToHost));
        std::vector<u64> slowest[2];
        for (int lap = 2 * WARMUP; lap < 2 * ROUNDS; lap++) {
            u64 nanoseconds = 0;
            for (const Stopwatch &stopwatch : all) nanoseconds = std::max(nanoseconds, stopwatch.times[lap]);
            slowest[lap % 2].push_back(nanoseconds);
        }
        return {median(slowest[0]) / 1e3, median(slowest[1]) / 1e3};
    }
};

// After the repeats come the shapes, each as RANKS,EXPERTS,TOKENS. Those after the word `halves` make each call as
// two launches, as a hook does.
int main(int argc, char **argv) {
    int repeats = repeats_from(argc, argv);
    bool in_halves = false;
    for (int i = 2; i < argc; i++) {
        if (argv[i] == std::string("halves")) {
            in_halves = true;
            continue;
        }
        Shape shape;
        if (sscanf(argv[i], "%d,%d,%d", &shape.ranks, &shape.experts, &shape.tokens) != 3 || shape.ranks < 2 ||
            shape.ranks > 32 || shape.experts < TOPK || shape.experts % shape.ranks || shape.tokens < 1) {
            fail(text("%s is not RANKS,EXPERTS,TOKENS, with 2 to 32 ranks that share the experts evenly", argv[i]));
        }
        Ranks ranks(shape, in_halves);
        std::vector<double> dispatches, combines, steps;
        for (int run = 0; run < repeats; run++) {
            auto [dispatch, combine] = ranks.run();
            dispatches.push_back(dispatch);
            combines.push_back(combine);
            steps.push_back(dispatch + combine);
        }
        std::string fields = text(R"("shape":{"ranks":%d,"experts":%d,"tokens":%d,"hidden":%d,"skew":0},)", shape.ranks,
                                  shape.experts, shape.tokens, HIDDEN);
        const char *note = "DeepEP's low-latency kernels, FP8, ranks as streams";
        std::string name = in_halves ? "deepep.halves" : "deepep";
        report_with(name + ".dispatch", fields, "us", dispatches, note);
        report_with(name + ".combine", fields, "us", combines, note);
        report_with(name + ".step", fields, "us", steps, note);
    }
}
