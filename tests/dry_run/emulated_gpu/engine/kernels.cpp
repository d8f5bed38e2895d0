// Kernel launches, failures, and the calls that device.py makes.
#include <signal.h>
#include <unistd.h>

#include <cstdio>

#include "../../null_device/device.h"
#include "emulator.h"

namespace emulator {

std::unique_lock<std::recursive_mutex> lock() {
    static auto& mutex = *new std::recursive_mutex;
    return std::unique_lock(mutex);
}

void fail(const std::string& message) {
    raise(SIGURG);  // device.py has Python print its stack at this signal
    dprintf(STDERR_FILENO, "error: on the emulated GPU, %s; see docs/emulated-gpu.md\n", message.c_str());
    _exit(1);
}

Muted& muted() {
    thread_local Muted state;
    return state;
}

}  // namespace emulator

using namespace emulator;

void engine::launch(const char* kernel, Stream) {
    if (!muted().depth) fail(std::string("the kernel ") + kernel + " has no values");
    muted().launches++;
}

extern "C" {

void emulator_mute(int change) { muted().depth += change; }
bool emulator_is_muted() { return muted().depth; }

void emulator_launch(Stream stream, const char* kernel) { launch_kernel(stream, kernel); }

char* emulator_values_at(const void* pointer) { return values_at(pointer); }

void emulator_access(const void* start, size_t size, bool writes, Stream stream, const char* name) {
    access({start, size}, writes ? Use::WRITES : Use::READS, stream, name);
}

void emulator_fail(const char* message) { fail(message); }
}
