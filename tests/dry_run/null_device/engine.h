// What the device does with the work that it is given. idle.cpp does nothing, and ../emulated_gpu computes.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <string_view>

struct ncclComm {
    // The same on all its ranks: PyTorch passes the first rank's `ncclUniqueId` to the others, through its store.
    unsigned long id;
    int rank, size;
};

namespace engine {

using Stream = const void*;
using Event = const void*;

// Addresses that the host cannot read or write.
void* allocate(size_t size);
void release(void* start, size_t size);

void copy(void* to, const void* from, size_t size, Stream stream);
void fill(void* to, int byte, size_t size, Stream stream);
void launch(const char* kernel, Stream stream);

void record(Event event, Stream stream);
void stream_waits(Stream stream, Event event);
bool has_happened(Event event);
void host_waits_for_event(Event event);
void host_waits_for_stream(Stream stream);
void host_waits_for_device();

constexpr int ALL_RANKS = -1;

// One call of NCCL.
struct Transfer {
    std::string_view kind;
    const void* input;
    void* output;
    // The elements that pass from one rank to another.
    size_t count;
    ncclDataType_t type;
    ncclComm_t communicator;
    Stream stream;
    // Of a send or a receive, or the root of a broadcast.
    int peer = ALL_RANKS;
    ncclRedOp_t reduction = ncclSum;
};

void transfer(const Transfer& call);

}  // namespace engine
