// Open MPI's allreduce and all-to-all on the CPU, timed and checked as benches/targets/no_gpu/collectives.rs does
// gin-rt's. The arguments are the number of repeats, and the sizes of a rank's buffer in bytes.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

static float source_value(int version, int sender, size_t index) { return (index + 7 * sender + 13 * version) % 61; }

static void call(int reduces, float *to, const float *from, size_t len) {
    if (reduces) MPI_Allreduce(from, to, len, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else MPI_Alltoall(from, len / ranks, MPI_FLOAT, to, len / ranks, MPI_FLOAT, MPI_COMM_WORLD);
}

static void fill(float *from, size_t len, int version) {
    for (size_t i = 0; i < len; i++) from[i] = source_value(version, rank, i);
}

static void verify(int reduces, const float *to, size_t len, int version) {
    size_t piece = len / ranks;
    for (size_t i = 0; i < len; i++) {
        float expected = 0;
        if (reduces) {
            for (int sender = 0; sender < ranks; sender++) expected += source_value(version, sender, i);
        } else {
            expected = source_value(version, i / piece, rank * piece + i % piece);
        }
        if (to[i] != expected) {
            fprintf(stderr, "wrong data at element %zu of %zu\n", i, len);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
}

static int compare(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

// The median microseconds of a call, on the slowest rank.
static double time_calls(int reduces, float *to, const float *from, size_t len) {
    enum { LEAST_CALLS = 5, MOST_CALLS = 2000 };
    size_t calls = (64 << 20) / (len * sizeof(float));
    calls = calls < LEAST_CALLS ? LEAST_CALLS : calls > MOST_CALLS ? MOST_CALLS : calls;
    double times[MOST_CALLS], slowest;
    MPI_Barrier(MPI_COMM_WORLD);
    for (size_t i = 0; i < calls; i++) {
        double started = MPI_Wtime();
        call(reduces, to, from, len);
        times[i] = (MPI_Wtime() - started) * 1e6;
    }
    qsort(times, calls, sizeof *times, compare);
    MPI_Allreduce(&times[calls / 2], &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return slowest;
}

static void measure(int reduces, size_t bytes, int repeats) {
    size_t len = bytes / sizeof(float);
    if (!reduces) len = (len + ranks - 1) / ranks * ranks;
    float *from = aligned_alloc(4096, (len * sizeof(float) + 4095) / 4096 * 4096);
    float *to = aligned_alloc(4096, (len * sizeof(float) + 4095) / 4096 * 4096);
    double runs[repeats];
    fill(from, len, 0);
    call(reduces, to, from, len);
    for (int run = 0; run < repeats; run++) runs[run] = time_calls(reduces, to, from, len);
    verify(reduces, to, len, 0);
    fill(from, len, 1);
    call(reduces, to, from, len);
    verify(reduces, to, len, 1);
    free(from);
    free(to);

    if (rank != 0) return;
    const char *settings = getenv("PEER_SETTINGS");
    printf("{\"name\":\"mpi.%s\",\"bytes\":%zu,\"unit\":\"us\",\"runs\":[", reduces ? "allreduce" : "alltoall", bytes);
    for (int run = 0; run < repeats; run++) printf("%s%g", run ? "," : "", runs[run]);
    printf("],\"note\":\"Open MPI %d.%d.%d, %d ranks; %s\"}\n", OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
           OMPI_RELEASE_VERSION, ranks, settings ? settings : "");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int reduces = 1; reduces >= 0; reduces--) {
        for (int i = 2; i < argc; i++) measure(reduces, atol(argv[i]), atoi(argv[1]));
    }
    MPI_Finalize();
}
