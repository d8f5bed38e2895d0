// The null device's engine. Memory holds nothing, no kernel runs, and all work is over as soon as it is asked for.
#include <sys/mman.h>

#include <cstring>

#include "device.h"
#include "engine.h"

namespace engine {

void* allocate(size_t size) { return map_pages(size, PROT_NONE); }
void release(void* start, size_t size) { munmap(start, size); }

// A copy to the host has no values to bring, and gives zeros.
void copy(void* to, const void*, size_t size, Stream) {
    if (!is_device_memory(to)) memset(to, 0, size);
}

void fill(void*, int, size_t, Stream) {}
void launch(const char*, Stream) {}
void record(Event, Stream) {}
void stream_waits(Stream, Event) {}
bool has_happened(Event) { return true; }
void host_waits_for_event(Event) {}
void host_waits_for_stream(Stream) {}
void host_waits_for_device() {}
void transfer(const Transfer&) {}

}  // namespace engine
