// Takes the place of DeepEP's header of this name, through which its kernels reach NVSHMEM.
//
// NVSHMEM has one rank to a process. Here all ranks are in one process, with their heaps `HEAP_BYTES` apart,
// so the kernels take their NVLink path to every peer. Their RDMA path is left out, which only saves them
// instructions.
#pragma once

#include <cooperative_groups.h>

#include "heaps.h"
// These two are DeepEP's.
#include "launch.cuh"
#include "utils.cuh"

namespace cg = cooperative_groups;

// Compiling the kernels for every hidden size would take eight times as long.
#undef SWITCH_HIDDEN
#define SWITCH_HIDDEN(launch) \
    do { \
        launch(HIDDEN); \
    } while (false)

__device__ inline uint64_t nvshmemi_get_p2p_ptr(uint64_t own, int rank, int peer) {
    uint64_t theirs = own + (peer - rank) * HEAP_BYTES;
    __builtin_assume(theirs != 0);
    return theirs;
}

// The kernels assert that there is a queue pair for each local expert.
struct QueuePairs {
    int num_rc_per_pe = 1024, num_devices_initialized = 0;
    __device__ const QueuePairs *operator->() const { return this; }
};

__device__ inline QueuePairs ibgda_get_state() { return {}; }

#define nvshmemi_ibgda_amo_nonfetch_add(...) __trap()
#define nvshmemi_ibgda_put_nbi_warp(...) __trap()
#define nvshmemi_ibgda_quiet(...) __trap()
#define nvshmemi_ibgda_rma_p(...) __trap()
#define nvshmemx_barrier_all_block() __trap()
