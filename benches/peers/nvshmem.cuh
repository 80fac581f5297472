// What the NVSHMEM programs share. All ranks use the first GPU.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include "common.cuh"

inline int join(int ranks) {
    CHECK(cudaSetDevice(0));
    nvshmem_init();
    if (nvshmem_n_pes() != ranks) fail(text("this takes %d ranks", ranks));
    return nvshmem_my_pe();
}

template <class T> T *symmetric(size_t count) {
    void *memory = nvshmem_calloc(count, sizeof(T));
    if (!memory) fail("the symmetric heap is full");
    return static_cast<T *>(memory);
}

// Gives every rank the same figure, so that all choose the same variant.
inline double largest_of_all(double mine) {
    static double *pair = symmetric<double>(2);
    CHECK(cudaMemcpy(pair, &mine, sizeof mine, cudaMemcpyHostToDevice));
    finish();
    CHECK(nvshmem_double_max_reduce(NVSHMEM_TEAM_WORLD, pair + 1, pair, 1));
    CHECK(cudaMemcpy(&mine, pair + 1, sizeof mine, cudaMemcpyDeviceToHost));
    return mine;
}

inline void report_once(const std::string &name, size_t bytes, const char *unit, const std::vector<double> &runs,
                        const std::string &how) {
    if (nvshmem_my_pe() != 0) return;
    report(name, bytes, unit, runs,
           text("NVSHMEM %d.%d.%d, %s", NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                NVSHMEM_VENDOR_PATCH_VERSION, how.c_str()));
}
