// NVSHMEM's on-stream allreduce and all-to-all among four processes on one GPU.
#include "nvshmem.cuh"

constexpr int RANKS = 4;

// Small whole numbers, so that sums are exact in any order.
__device__ float element(int rank, size_t index) { return pattern(index * RANKS + rank) >> 48; }

__global__ void fill_elements(float *send, size_t count, int rank) {
    for (size_t i = grid_thread(); i < count; i += grid_threads()) send[i] = element(rank, i);
}

__global__ void verify_elements(const float *recv, size_t count, int rank, bool reduced) {
    size_t piece = count / RANKS;
    for (size_t i = grid_thread(); i < count; i += grid_threads()) {
        float sum = 0;
        for (int peer = 0; peer < RANKS; peer++) sum += element(peer, i);
        if (recv[i] != (reduced ? sum : element(i / piece, rank * piece + i % piece))) wrong_data = true;
    }
}

void measure(const Job &job, int repeats, float *send, float *recv) {
    static cudaStream_t stream = new_stream();
    bool reduce = job.measure == "allreduce";
    size_t count = job.bytes / sizeof(float);
    int rank = nvshmem_my_pe(), calls = std::clamp<int>((16 << 20) / job.bytes, 2, 20);
    int rounds = job.bytes > (1 << 20) ? 3 : 9;
    auto enqueue_calls = [&] {
        for (int call = 0; call < calls; call++) {
            if (reduce) CHECK(nvshmemx_float_sum_reduce_on_stream(NVSHMEM_TEAM_WORLD, recv, send, count, stream));
            else CHECK(nvshmemx_float_alltoall_on_stream(NVSHMEM_TEAM_WORLD, recv, send, count / RANKS, stream));
        }
    };
    fill_elements<<<32, 1024>>>(send, count, rank);
    finish();

    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    enqueue_calls();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&replay, graph));
    cudaEvent_t start, end;
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&end));

    auto round_us = [&](bool graphed) {
        auto enqueue = [&] {
            if (graphed) CHECK(cudaGraphLaunch(replay, stream));
            else enqueue_calls();
        };
        // Small calls go untimed first, so that the ranks are in step and the host is ahead of the GPU.
        nvshmemx_barrier_all_on_stream(stream);
        if (job.bytes <= (1 << 20)) enqueue();
        CHECK(cudaEventRecord(start, stream));
        enqueue();
        CHECK(cudaEventRecord(end, stream));
        finish();
        float milliseconds;
        CHECK(cudaEventElapsedTime(&milliseconds, start, end));
        return largest_of_all(1e3 * milliseconds / calls);
    };
    auto microseconds = [&](bool graphed) {
        clear(recv, job.bytes);
        double result = median(repeat(rounds, [&] { return round_us(graphed); }));
        verify_elements<<<32, 1024>>>(recv, count, rank, reduce);
        finish();
        return result;
    };
    bool graphed = cheapest<bool>({false, true}, microseconds);
    report_once("nvshmem." + job.measure, job.bytes, "us", repeat(repeats, [&] { return microseconds(graphed); }),
                text("%d calls %s", calls, graphed ? "in a graph" : "on a stream"));
    CHECK(cudaGraphExecDestroy(replay));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaEventDestroy(start));
    CHECK(cudaEventDestroy(end));
}

int main(int argc, char **argv) {
    int repeats = repeats_from(argc, argv);
    std::vector<Job> jobs = jobs_from(argc, argv);
    size_t count = 1;
    for (const Job &job : jobs) count = std::max(count, job.bytes / sizeof(float));
    join(RANKS);
    float *send = symmetric<float>(count), *recv = symmetric<float>(count);
    for (const Job &job : jobs) measure(job, repeats, send, recv);
    nvshmem_finalize();
}
