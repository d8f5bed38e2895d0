// The contents of device memory, and copies. Each allocation is followed by as many bytes again, which hold its values.
// So its own addresses stay closed to the host, as on a GPU.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "../../null_device/device.h"
#include "emulator.h"

using namespace emulator;

namespace {

constexpr char POISON = '\xff';

size_t page_size() { return getpagesize(); }

// Sets the rights of the pages that lie wholly within the span.
void protect(Span span, int rights) {
    uintptr_t start = (uintptr_t(span.start) + page_size() - 1) / page_size() * page_size();
    uintptr_t end = uintptr_t(span.end()) / page_size() * page_size();
    if (start < end) mprotect(reinterpret_cast<void*>(start), end - start, rights);
}

struct sigaction earlier_handler;

void on_fault(int number, siginfo_t* fault, void*) {
    if (is_pinned_memory(fault->si_addr)) fail("there is a race: the host touches what a copy to the host writes");
    if (is_device_memory(fault->si_addr)) fail("the host touches the device's memory");
    sigaction(number, &earlier_handler, nullptr);  // which gets the fault when it comes again
}

// Called often, since Python's fault handler may have taken the signal meanwhile.
void catch_faults() {
    struct sigaction handler = {}, replaced;
    handler.sa_sigaction = on_fault;
    handler.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &handler, &replaced);
    if (replaced.sa_sigaction != on_fault) earlier_handler = replaced;
}

// The host must keep away until it has waited. Its whole pages are closed meanwhile, and the rest of it reads as NaN.
void arrive_later(char* to, std::string bytes, Stream stream) {
    Span span(to, bytes.size());
    memset(to, POISON, span.size);
    catch_faults();
    protect(span, PROT_NONE);
    defer(span, stream, [to, span, bytes = std::move(bytes)] {
        protect(span, PROT_READ | PROT_WRITE);
        if (std::string_view(to, span.size).find_first_not_of(POISON) != std::string_view::npos) {
            fail("there is a race: the host has written what a copy to the host writes");
        }
        bytes.copy(to, span.size);
    });
}

// The host must leave it as it is until it has waited.
void check_later(const char* from, std::string bytes, Stream stream) {
    Span span(from, bytes.size());
    defer(span, stream, [from, bytes = std::move(bytes)] {
        if (memcmp(from, bytes.data(), bytes.size())) {
            fail("there is a race: the host has written what a copy to the device reads");
        }
    });
}

}  // namespace

char* emulator::values_at(const void* pointer) {
    return static_cast<char*>(const_cast<void*>(pointer)) + allocation_size(pointer);
}

void emulator::poison(Span span) {
    finish_deferred(span);
    memset(values_at(span.start), POISON, span.size);
}

void* engine::allocate(size_t size) {
    void* start = map_pages(2 * size, PROT_READ | PROT_WRITE);
    catch_faults();
    protect({start, size}, PROT_NONE);
    return start;
}

void engine::release(void* start, size_t size) { munmap(start, 2 * size); }

void engine::fill(void* to, int byte, size_t size, Stream stream) {
    if (muted().depth) return launch("memset", stream);
    access({to, size}, Use::WRITES, stream, "memset");
    memset(values_at(to), byte, size);
}

void engine::copy(void* to, const void* from, size_t size, Stream stream) {
    if (muted().depth) {
        if (!is_device_memory(to)) memset(to, 0, size);
        return launch("copy", stream);
    }
    if (!size) return;
    auto locked = lock();
    const char* name = !is_device_memory(to)     ? "a copy to the host"
                       : !is_device_memory(from) ? "a copy to the device"
                                                 : "a copy";
    // With memory that is not pinned, the host's side of the copy is over when the call returns.
    if (is_device_memory(from) || is_pinned_memory(from)) access({from, size}, Use::READS, stream, name);
    if (is_device_memory(to) || is_pinned_memory(to)) access({to, size}, Use::WRITES, stream, name);
    const char* values = values_at(from);
    if (is_pinned_memory(to)) return arrive_later(values_at(to), {values, size}, stream);
    memmove(values_at(to), values, size);
    if (is_pinned_memory(from)) check_later(values, {values, size}, stream);
}
