// ncclSend and ncclRecv between two processes on one GPU. They claim to be on different hosts, so NCCL
// uses its sockets. Rank 0 sends and keeps the time.
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.cuh"

constexpr size_t BUFFER_BYTES = 128 << 20, MAX_ROUNDS = 300;

// Every message of a run has its own place in both buffers, so all of them can be verified afterwards.
struct Link {
    int rank, pipe_end;
    ncclComm_t comm;
    cudaStream_t stream = new_stream();
    char *source = on_gpu<char>(BUFFER_BYTES), *target = on_gpu<char>(BUFFER_BYTES);
    std::vector<cudaEvent_t> marks = std::vector<cudaEvent_t>(MAX_ROUNDS);

    void send(const char *from, size_t bytes) { CHECK(ncclSend(from, bytes, ncclChar, 1 - rank, comm, stream)); }
    void recv(char *to, size_t bytes) { CHECK(ncclRecv(to, bytes, ncclChar, 1 - rank, comm, stream)); }

    // Queues all rounds without waiting for any, which hides the launches. Returns the median of all but the first.
    template <class Round> double median_ns(size_t rounds, Round enqueue) {
        clear(target, BUFFER_BYTES);
        for (size_t round = 0; round < rounds; round++) {
            enqueue(round);
            CHECK(cudaEventRecord(marks[round], stream));
        }
        for (u64 start = host_ns(); cudaStreamQuery(stream) == cudaErrorNotReady; usleep(200)) {
            if (host_ns() - start < WAIT_TIMEOUT_NS) continue;
            ncclCommAbort(comm); // Ends the kernels, which must not be killed under MPS.
            fail("NCCL timed out");
        }
        std::vector<float> milliseconds(rounds - 1);
        for (size_t i = 0; i + 1 < rounds; i++) CHECK(cudaEventElapsedTime(&milliseconds[i], marks[i], marks[i + 1]));
        return median(milliseconds) * 1e6;
    }
};

// Gives rank 1 the value that rank 0 has.
template <class T> void share(const Link &link, T &value) {
    ssize_t moved = link.rank == 0 ? write(link.pipe_end, &value, sizeof(T)) : read(link.pipe_end, &value, sizeof(T));
    if (moved != sizeof(T)) fail("the other rank is gone");
}

template <class Calls> void together(bool grouped, Calls calls) {
    if (grouped) CHECK(ncclGroupStart());
    calls();
    if (grouped) CHECK(ncclGroupEnd());
}

// Rank 1 returns what it got, so only rank 0 may group its two calls.
double round_trip_ns(Link &link, size_t bytes, bool grouped) {
    size_t rounds = bytes > 65536 ? 40 : MAX_ROUNDS;
    double nanoseconds = link.median_ns(rounds, [&](size_t round) {
        char *source = link.source + round * bytes, *target = link.target + round * bytes;
        together(grouped && link.rank == 0, [&] {
            if (link.rank == 0) link.send(source, bytes);
            link.recv(target, bytes);
            if (link.rank == 1) link.send(target, bytes);
        });
    });
    verify((u64 *)link.target, rounds * bytes / 8);
    return nanoseconds;
}

// Many messages one way, then eight bytes back.
double stream_ns(Link &link, size_t bytes, bool grouped) {
    size_t messages = messages_per_round(bytes), rounds = 8;
    double nanoseconds = link.median_ns(rounds, [&](size_t round) {
        together(grouped, [&] {
            for (size_t i = round * messages; i < (round + 1) * messages; i++) {
                if (link.rank == 0) link.send(link.source + i * bytes, bytes);
                else link.recv(link.target + i * bytes, bytes);
            }
        });
        if (link.rank == 0) link.recv(link.target, 8);
        else link.send(link.source, 8);
    });
    verify((u64 *)link.target, link.rank == 0 ? 1 : rounds * messages * bytes / 8);
    return nanoseconds;
}

void measure(Link &link, const Job &job, int repeats) {
    bool latency = job.measure == "round_trip";
    auto nanoseconds = [&](bool grouped) { return (latency ? round_trip_ns : stream_ns)(link, job.bytes, grouped); };
    bool grouped = cheapest<bool>({false, true}, nanoseconds);
    share(link, grouped);
    std::vector<double> runs = repeat(repeats, [&] {
        return latency ? nanoseconds(grouped) / 1e3 : messages_per_round(job.bytes) * job.bytes / nanoseconds(grouped);
    });
    if (link.rank != 0) return;
    report("nccl.sockets." + job.measure, job.bytes, latency ? "us" : "GB/s", runs,
           text("NCCL %d.%d.%d, %s calls", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH, grouped ? "grouped" : "separate"));
}

int main(int argc, char **argv) {
    int repeats = repeats_from(argc, argv), ends[2];
    CHECK(pipe(ends));
    pid_t child = fork(); // Before any CUDA call, since a context does not survive it.
    if (child < 0) fail("cannot fork");
    int rank = child == 0;
    close(ends[rank]);
    Link link = {rank, ends[1 - rank]};
    CHECK(setenv("NCCL_HOSTID", text("rank%d", link.rank).c_str(), 1));

    ncclUniqueId id;
    if (link.rank == 0) CHECK(ncclGetUniqueId(&id));
    share(link, id);
    CHECK(ncclCommInitRank(&link.comm, 2, id, link.rank));
    for (cudaEvent_t &mark : link.marks) CHECK(cudaEventCreate(&mark));
    fill((u64 *)link.source, BUFFER_BYTES / 8);

    for (const Job &job : jobs_from(argc, argv)) measure(link, job, repeats);
    CHECK(ncclCommDestroy(link.comm));
    int status = 0;
    if (link.rank == 0 && (waitpid(child, &status, 0) < 0 || status != 0)) fail("rank 1 failed");
}
