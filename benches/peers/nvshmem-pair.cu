// NVSHMEM's device-side puts between two processes on one GPU. Rank 0 sends and keeps the time.
#include <cooperative_groups.h>

#include "nvshmem.cuh"

constexpr size_t BUFFER_WORDS = (16 << 20) / 8, MAX_ROUNDS = 4000;

enum Signal { BALL = 0, SENT = 16, RECEIVED = 32, CHECKED = 48, SIGNAL_WORDS = 64 }; // A cache line each.

struct Pair {
    int rank;
    u64 *send, *recv, *times;
    uint64_t *signals;

    void reset(size_t words) const {
        fill(send, words);
        clear(recv, words * 8);
        clear(signals, SIGNAL_WORDS * 8);
        nvshmem_barrier_all();
    }

    double median_ns(size_t rounds) const { return largest_of_all(rank == 0 ? median_round_ns(times, rounds) : 0); }

    // The poll of nvshmem_signal_wait_until, with a deadline.
    __device__ void wait(Signal signal, u64 round) const {
        gpu_wait([&] { return nvshmem_uint64_test(signals + signal, NVSHMEM_CMP_GE, round); });
    }

    __device__ void set(Signal signal, u64 round) const {
        nvshmemx_signal_op(signals + signal, round, NVSHMEM_SIGNAL_SET, 1 - rank);
    }
};

// The work of `ping_pong` in ptx/kernels/src/latency.rs. Block puts synchronise the block themselves.
template <bool BLOCK, bool NBI, int OP> __global__ void ping_pong(Pair pair, size_t bytes, u64 rounds) {
    bool leader = !BLOCK || threadIdx.x == 0;
    uint64_t *ball = pair.signals + BALL;
    int peer = 1 - pair.rank;
    for (u64 round = 1; round <= rounds; round++) {
        auto receive = [&] {
            pair.wait(BALL, round);
            check_stamp(pair.recv, bytes / 8, round);
        };
        u64 start = gpu_ns(), value = OP == NVSHMEM_SIGNAL_SET ? round : 1;
        if (leader && pair.rank == 1) receive();
        if (leader) stamp(pair.send, bytes / 8, round);
        if (BLOCK && NBI) nvshmemx_putmem_signal_nbi_block(pair.recv, pair.send, bytes, ball, value, OP, peer);
        else if (BLOCK) nvshmemx_putmem_signal_block(pair.recv, pair.send, bytes, ball, value, OP, peer);
        else if (NBI) nvshmem_putmem_signal_nbi(pair.recv, pair.send, bytes, ball, value, OP, peer);
        else nvshmem_putmem_signal(pair.recv, pair.send, bytes, ball, value, OP, peer);
        if (leader && pair.rank == 0) receive();
        if (leader) pair.times[round - 1] = gpu_ns() - start;
    }
    nvshmem_quiet();
}

struct PingPong {
    void (*kernel)(Pair, size_t, u64);
    const char *name;
};

template <bool BLOCK> std::vector<PingPong> ping_pongs() {
    return {{ping_pong<BLOCK, false, NVSHMEM_SIGNAL_SET>, "putmem_signal, SET"},
            {ping_pong<BLOCK, false, NVSHMEM_SIGNAL_ADD>, "putmem_signal, ADD"},
            {ping_pong<BLOCK, true, NVSHMEM_SIGNAL_SET>, "putmem_signal_nbi, SET"},
            {ping_pong<BLOCK, true, NVSHMEM_SIGNAL_ADD>, "putmem_signal_nbi, ADD"}};
}

void round_trip(Pair pair, int repeats, size_t bytes) {
    bool block = bytes >= 512;
    size_t rounds = bytes > 65536 ? 300 : MAX_ROUNDS;
    auto microseconds = [&](PingPong variant) {
        pair.reset(bytes / 8);
        variant.kernel<<<1, block ? 256 : 1>>>(pair, bytes, rounds);
        verify(pair.recv, bytes / 8, bytes / 8);
        return pair.median_ns(rounds) / 1e3;
    };
    PingPong best = cheapest(block ? ping_pongs<true>() : ping_pongs<false>(), microseconds);
    report_once("nvshmem.round_trip", bytes, "us", repeat(repeats, [&] { return microseconds(best); }),
                text("%s, %s", block ? "a block of 256" : "one thread", best.name));
}

// The floor of a put: `THREADS` threads copy with eight loads in flight each, and never synchronise.
template <int THREADS> __device__ void plain_copy(u64 *to, const u64 *from, size_t words) {
    constexpr int LOADS = 8;
    int units = words / 2;
    for (int first = threadIdx.x % THREADS; first < units; first += LOADS * THREADS) {
        int4 loaded[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if (first + i * THREADS < units) loaded[i] = __ldcg((const int4 *)from + first + i * THREADS);
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if (first + i * THREADS < units) __stwb((int4 *)to + first + i * THREADS, loaded[i]);
        }
    }
}

constexpr size_t ROW_WORDS = 7168 / 8, ROWS = 2048, PASSES = 8, ROW_LAUNCHES = 9;

// Widens `span` to run from the first block's start to the last block's end. The start is kept inverted,
// so that both begin at zero.
template <bool FIXED, bool PLAIN>
__global__ void __launch_bounds__(1024) put_rows(Pair pair, size_t row_words, u64 *span) {
    u64 *theirs = (u64 *)nvshmem_ptr(pair.recv, 1);
    size_t words = FIXED ? ROW_WORDS : row_words;
    u64 start = gpu_ns();
    for (size_t put = grid_thread() / 32; put < PASSES * ROWS; put += grid_threads() / 32) {
        size_t offset = put % ROWS * words;
        if (PLAIN) plain_copy<32>(theirs + offset, pair.send + offset, words);
        else nvshmemx_putmem_nbi_warp(pair.recv + offset, pair.send + offset, words * 8, 1);
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    nvshmem_quiet();
    atomicMax(&span[1], gpu_ns());
    atomicMax(&span[0], ~start);
}

struct RowPuts {
    int threads;
    bool fixed; // Whether the compiler knows a row's length, and so can unroll the copy.
};

template <bool PLAIN> void rows(Pair pair, int repeats, int blocks) {
    auto launch_ns = [&](RowPuts variant) {
        u64 span[2];
        clear(pair.times, sizeof span);
        auto kernel = variant.fixed ? put_rows<true, PLAIN> : put_rows<false, PLAIN>;
        kernel<<<blocks, variant.threads>>>(pair, ROW_WORDS, pair.times);
        finish();
        CHECK(cudaMemcpy(span, pair.times, sizeof span, cudaMemcpyDeviceToHost));
        return double(span[1] - ~span[0]);
    };
    auto nanoseconds = [&](RowPuts variant) {
        pair.reset(ROWS * ROW_WORDS);
        double mine = pair.rank == 0 ? median(repeat(ROW_LAUNCHES, [&] { return launch_ns(variant); })) : 0;
        nvshmem_barrier_all();
        if (pair.rank == 1) verify(pair.recv, ROWS * ROW_WORDS);
        return largest_of_all(mine);
    };
    RowPuts best = cheapest<RowPuts>(
        {{256, false}, {512, false}, {1024, false}, {256, true}, {512, true}, {1024, true}}, nanoseconds);
    report_once(text(PLAIN ? "bare.rows.%d" : "nvshmem.rows.%d", blocks), ROW_WORDS * 8, "GB/s",
                repeat(repeats, [&] { return PASSES * ROWS * ROW_WORDS * 8 / nanoseconds(best); }),
                text("%s, %d x %d threads, length known at %s time", PLAIN ? "a plain copy" : "putmem_nbi_warp", blocks,
                     best.threads, best.fixed ? "compile" : "run"));
}

constexpr u64 STREAM_ROUNDS = 50;

// These two do the work of their namesakes in ptx/kernels/src/stream.rs.
template <bool PLAIN, int THREADS> __global__ void send_rounds(Pair pair, size_t messages, size_t words) {
    u64 *theirs = (u64 *)nvshmem_ptr(pair.recv, 1);
    auto grid = cooperative_groups::this_grid();
    for (u64 round = 1; round <= STREAM_ROUNDS; round++) {
        for (size_t i = grid_thread(); i < messages; i += grid_threads()) stamp(pair.send + i * words, words, round);
        grid.sync();
        u64 start = gpu_ns();
        grid.sync();
        for (size_t i = grid_thread() / THREADS; i < messages; i += grid_threads() / THREADS) {
            if (PLAIN) plain_copy<THREADS>(theirs + i * words, pair.send + i * words, words);
            else if (THREADS == 32) nvshmemx_putmem_nbi_warp(pair.recv + i * words, pair.send + i * words, words * 8, 1);
            else nvshmemx_putmem_nbi_block(pair.recv + i * words, pair.send + i * words, words * 8, 1);
        }
        grid.sync();
        if (grid_thread() == 0) {
            nvshmem_fence();
            pair.set(SENT, round);
            pair.wait(RECEIVED, round);
            pair.times[round - 1] = gpu_ns() - start;
            pair.wait(CHECKED, round);
        }
        grid.sync();
    }
}

__global__ void receive_rounds(Pair pair, size_t messages, size_t words) {
    auto grid = cooperative_groups::this_grid();
    for (u64 round = 1; round <= STREAM_ROUNDS; round++) {
        if (grid_thread() == 0) {
            pair.wait(SENT, round);
            pair.set(RECEIVED, round);
        }
        grid.sync();
        for (size_t i = grid_thread(); i < messages; i += grid_threads()) {
            check_stamp(pair.recv + i * words, words, round);
        }
        grid.sync();
        if (grid_thread() == 0) pair.set(CHECKED, round);
    }
}

template <bool PLAIN> void bandwidth(Pair pair, int repeats, size_t bytes) {
    size_t messages = messages_per_round(bytes), words = bytes / 8;
    auto nanoseconds = [&](bool by_warps) {
        pair.reset(messages * words);
        void *arguments[] = {&pair, &messages, &words};
        auto send = by_warps ? send_rounds<PLAIN, 32> : send_rounds<PLAIN, 256>;
        CHECK(cudaLaunchCooperativeKernel(pair.rank == 0 ? send : receive_rounds, 16, 256, arguments));
        finish();
        if (pair.rank == 1) verify(pair.recv, messages * words, words);
        return pair.median_ns(STREAM_ROUNDS);
    };
    bool by_warps = cheapest<bool>({false, true}, nanoseconds);
    auto rate = [&] { return messages * bytes / nanoseconds(by_warps); };
    report_once(PLAIN ? "bare.bandwidth" : "nvshmem.bandwidth", bytes, "GB/s", repeat(repeats, rate),
                text("%s by %s, 16 x 256 threads", PLAIN ? "a plain copy" : "putmem_nbi", by_warps ? "warps" : "blocks"));
}

int main(int argc, char **argv) {
    int repeats = repeats_from(argc, argv);
    Pair pair = {join(2), symmetric<u64>(BUFFER_WORDS), symmetric<u64>(BUFFER_WORDS), on_gpu<u64>(MAX_ROUNDS),
                 symmetric<uint64_t>(SIGNAL_WORDS)};
    for (size_t bytes : {8, 16, 32, 64, 256, 512, 4096, 8192, 16384, 65536, 1048576}) round_trip(pair, repeats, bytes);
    for (int blocks : {8, 16}) {
        rows<false>(pair, repeats, blocks);
        rows<true>(pair, repeats, blocks);
    }
    for (size_t bytes = 4096; bytes <= 1048576; bytes *= 4) {
        bandwidth<false>(pair, repeats, bytes);
        bandwidth<true>(pair, repeats, bytes);
    }
    nvshmem_finalize();
}
