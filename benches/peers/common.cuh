// What every program here shares: checks, clocks, bounded waits, test data and the JSON lines.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

using u64 = unsigned long long;

constexpr u64 WAIT_TIMEOUT_NS = 5'000'000'000;

template <class... Args> std::string text(const char *format, Args... args) {
    char buffer[256];
    snprintf(buffer, sizeof buffer, format, args...);
    return buffer;
}

// Skips the exit handlers, which could wait for a kernel or a peer that will never finish.
[[noreturn]] inline void fail(const std::string &why) {
    fprintf(stderr, "error: %s\n", why.c_str());
    _Exit(1);
}

// CUDA's runtime and driver, NCCL and NVSHMEM all return zero for success.
#define CHECK(call) \
    do { \
        if (int code = (call)) fail(text("%s:%d: code %d from %s", __FILE__, __LINE__, code, #call)); \
    } while (0)

template <class T> T *on_gpu(size_t count) {
    T *memory;
    CHECK(cudaMalloc(&memory, count * sizeof(T)));
    CHECK(cudaMemset(memory, 0, count * sizeof(T)));
    CHECK(cudaDeviceSynchronize());
    return memory;
}

template <class T> T *pinned(size_t count) {
    T *memory;
    CHECK(cudaHostAlloc(&memory, count * sizeof(T), cudaHostAllocMapped));
    std::fill_n(memory, count, T{});
    return memory;
}

inline cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

// Clocks and waits.

inline u64 host_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

__device__ inline u64 gpu_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    return now;
}

static __device__ volatile bool timed_out, wrong_data;

// Reads the clock seldom, to keep it out of short waits. One timeout ends all later waits too.
template <class Ready> __device__ bool gpu_wait(Ready ready) {
    u64 start = 0;
    for (unsigned spins = 1; !ready(); spins++) {
        if (spins % 256) continue;
        if (!start) start = gpu_ns();
        if (gpu_ns() - start > WAIT_TIMEOUT_NS) timed_out = true;
        if (timed_out) return false;
    }
    return true;
}

template <class Ready> void host_wait(Ready ready) {
    u64 start = 0;
    for (unsigned spins = 1; !ready(); spins++) {
        if (spins % 65536) continue;
        if (!start) start = host_ns();
        if (host_ns() - start > WAIT_TIMEOUT_NS) fail("the host timed out");
    }
}

// Waits for all kernels, and fails if one of them did.
inline void finish() {
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    bool late, wrong;
    CHECK(cudaMemcpyFromSymbol(&late, timed_out, sizeof late));
    CHECK(cudaMemcpyFromSymbol(&wrong, wrong_data, sizeof wrong));
    if (late || wrong) fail(late ? "a kernel timed out" : "wrong data");
}

// Test data, as in `gin bench`: a fixed pattern, with the round's number over both ends of a message.

__host__ __device__ inline u64 pattern(u64 index) { return (index + 1) * 0x9e3779b97f4a7c15; }

__device__ inline size_t grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline size_t grid_threads() { return gridDim.x * blockDim.x; }

__device__ inline void stamp(u64 *message, size_t words, u64 round) {
    message[0] = round;
    if (words > 1) message[words - 1] = round;
}

// Volatile, because the L1 cache may hold the last round's message.
__device__ inline void check_stamp(const volatile u64 *message, size_t words, u64 round) {
    u64 head = message[0], tail = words > 1 ? message[words - 1] : round;
    if (head != round || tail != round) wrong_data = true;
}

static __global__ void fill_kernel(u64 *data, size_t words) {
    for (size_t i = grid_thread(); i < words; i += grid_threads()) data[i] = pattern(i);
}

static __global__ void verify_kernel(const u64 *data, size_t words, size_t stamped_words) {
    for (size_t i = grid_thread(); i < words; i += grid_threads()) {
        bool is_stamp = stamped_words && (i + 1) % stamped_words < 2;
        if (!is_stamp && data[i] != pattern(i)) wrong_data = true;
    }
}

inline void fill(u64 *data, size_t words) {
    fill_kernel<<<64, 1024>>>(data, words);
    finish();
}

inline void clear(void *data, size_t bytes) {
    CHECK(cudaMemset(data, 0, bytes));
    finish();
}

// Expects what `fill` wrote, apart from the stamps of messages that are `stamped_words` long.
inline void verify(const u64 *data, size_t words, size_t stamped_words = 0) {
    verify_kernel<<<64, 1024>>>(data, words, stamped_words);
    finish();
}

// The messages in a round of `gin bench bandwidth`.
inline size_t messages_per_round(size_t bytes) { return std::min<size_t>(256, (16 << 20) / bytes); }

// Arguments and results.

inline int repeats_from(int argc, char **argv) {
    int repeats = argc > 1 ? atoi(argv[1]) : 0;
    if (repeats < 1) fail("the first argument is the number of repeats");
    return repeats;
}

struct Job {
    std::string measure;
    size_t bytes;
};

// After the repeats come measures, each followed by its sizes, so that `run` can vary the settings.
inline std::vector<Job> jobs_from(int argc, char **argv) {
    std::vector<Job> jobs;
    std::string measure;
    for (int i = 2; i < argc; i++) {
        if (size_t bytes = atol(argv[i])) jobs.push_back({measure, bytes});
        else measure = argv[i];
    }
    return jobs;
}

template <class T> double median(std::vector<T> values) {
    std::nth_element(values.begin(), values.begin() + values.size() / 2, values.end());
    return values[values.size() / 2];
}

// The median of the nanoseconds that a kernel stored for its rounds, less the first.
inline double median_round_ns(const u64 *gpu_times, size_t rounds) {
    std::vector<u64> times(rounds - 1);
    CHECK(cudaMemcpy(times.data(), gpu_times + 1, times.size() * sizeof(u64), cudaMemcpyDeviceToHost));
    return median(times);
}

// The option with the lowest cost. Callers measure it afresh, so that luck in the trial is not reported.
template <class Option, class Cost> Option cheapest(const std::vector<Option> &options, Cost cost) {
    std::vector<double> costs;
    for (const Option &option : options) costs.push_back(cost(option));
    return options[std::min_element(costs.begin(), costs.end()) - costs.begin()];
}

template <class Measure> std::vector<double> repeat(int repeats, Measure measure) {
    std::vector<double> runs(repeats);
    std::generate(runs.begin(), runs.end(), measure);
    return runs;
}

// Prints one JSON line, with the extra `fields`. The note gains the settings that `run` chose.
inline void report_with(const std::string &name, const std::string &fields, const char *unit,
                        const std::vector<double> &runs, std::string note) {
    const char *settings = getenv("PEER_SETTINGS");
    if (settings && *settings) note += std::string(", ") + settings;
    std::string figures;
    for (double run : runs) figures += text(figures.empty() ? "%.5g" : ",%.5g", run);
    printf("{\"name\":\"%s\",%s\"unit\":\"%s\",\"runs\":[%s],\"note\":\"%s\"}\n", name.c_str(), fields.c_str(), unit,
           figures.c_str(), note.c_str());
    fflush(stdout);
}

// The same for a message size. Zero `bytes` means no size.
inline void report(const std::string &name, size_t bytes, const char *unit, const std::vector<double> &runs,
                   const std::string &note) {
    report_with(name, bytes ? text("\"bytes\":%zu,", bytes) : "", unit, runs, note);
}
