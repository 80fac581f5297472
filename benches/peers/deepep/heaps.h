// What the harness and DeepEP's kernels are both compiled for.
#pragma once

constexpr int HIDDEN = 7168;
// The distance from each rank's symmetric heap to the next rank's.
constexpr long long HEAP_BYTES = 2ll << 30;
