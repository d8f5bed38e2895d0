// The emulated GPU: the null device, with an engine that computes.
//
// Work is done on the host, in the order in which the host asks for it. That is one order that a GPU might take. To
// learn whether any other would give the same result, each piece of work says which bytes it reads and writes, and
// order.cpp looks for two that no wait keeps apart.
#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

#include "../../null_device/engine.h"

namespace emulator {

using engine::Stream;

// Of the device's memory, or of pinned memory.
struct Span {
    const char* start;
    size_t size;

    Span(const void* start, size_t size) : start(static_cast<const char*>(start)), size(size) {}
    const char* end() const { return start + size; }
    bool overlaps(Span other) const { return start < other.end() && other.start < end(); }
    bool covers(Span other) const { return start <= other.start && other.end() <= end(); }
};

enum class Use { READS, WRITES };

// One lock for all of the engine's state.
std::unique_lock<std::recursive_mutex> lock();

// Ends the process with the message and the Python stack. An exception would be caught, or would meet C code.
[[noreturn]] void fail(const std::string& message);

// Work that is `name`, on `stream`, is about to touch these bytes. It fails if that races with earlier work.
void access(Span span, Use use, Stream stream, std::string_view name);

// The rest of the work that last called `access`. It is done when the host has waited for it, or other work needs
// the same bytes.
void defer(Span span, Stream stream, std::function<void()> rest);
void finish_deferred(Span span);

// Where the host finds the values of a device's address. An address of the host's own is returned as it is.
char* values_at(const void* pointer);

// Fills device memory with bytes that are NaN in every floating type, and -1 in every signed one.
void poison(Span span);

// A kernel has no code here, so launching one fails, unless the thread is muted: whoever has muted it supplies the
// values afterwards. Meanwhile it has the null device, and this is what it has done there.
struct Muted {
    int depth = 0;
    long launches = 0, host_waits = 0;
};
Muted& muted();

}  // namespace emulator
