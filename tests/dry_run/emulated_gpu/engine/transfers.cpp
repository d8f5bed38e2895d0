// NCCL's data. A call posts its input at once, as a file for each rank that it goes to. It collects its output only
// when that is needed, so a rank can go on past a receive, as its host does on a GPU.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>
#include <vector>

#include "emulator.h"

using namespace emulator;
using engine::Transfer;
using std::to_string;

namespace {

// Calls `function` with a value of the C++ type.
template <typename Function>
auto with_type(ncclDataType_t type, Function function) {
    switch (type) {
        case ncclInt8: return function(int8_t{});
        case ncclUint8: return function(uint8_t{});
        case ncclInt32: return function(int32_t{});
        case ncclInt64: return function(int64_t{});
        case ncclFloat16: return function(c10::Half{});
        case ncclBfloat16: return function(c10::BFloat16{});
        case ncclFloat32: return function(float{});
        case ncclFloat64: return function(double{});
        default: fail("NCCL's type " + to_string(type) + " has no values in transfers.cpp");
    }
}

// The bytes that pass from one rank to another.
size_t part_size(const Transfer& call) {
    return call.count * with_type(call.type, [](auto value) { return sizeof value; });
}

// The total is rounded to its type at each rank, as on NCCL's ring.
template <typename T>
T combine(T total, T term, ncclRedOp_t reduction) {
    switch (reduction) {
        case ncclSum:
        case ncclAvg: return total + term;
        case ncclProd: return total * term;
        case ncclMax: return std::max(total, term);
        case ncclMin: return std::min(total, term);
        default: fail("NCCL's reduction " + to_string(reduction) + " has no values in transfers.cpp");
    }
}

void reduce(const Transfer& call, const std::vector<std::string>& parts) {
    with_type(call.type, [&]<typename T>(T) {
        auto element = [&](size_t rank, size_t index) { return reinterpret_cast<const T*>(parts[rank].data())[index]; };
        T* output = reinterpret_cast<T*>(values_at(call.output));
        for (size_t index = 0; index < call.count; index++) {
            T total = element(0, index);
            for (size_t rank = 1; rank < parts.size(); rank++) {
                total = combine(total, element(rank, index), call.reduction);
            }
            output[index] = call.reduction == ncclAvg ? T(total / T(parts.size())) : total;
        }
    });
}

bool is_between_two(const Transfer& call) { return call.kind == "send" || call.kind == "receive"; }

// A letter's first line, on which its two ends must agree.
std::string describe(const Transfer& call) {
    std::string kind(is_between_two(call) ? "send or receive" : call.kind);
    return kind + " of " + to_string(call.count) + " elements of type " + to_string(call.type);
}

// Calls are matched by their order: among a communicator's collectives, or among its sends from one rank to another.
std::string next_number(const Transfer& call) {
    static auto& counts = *new std::map<std::tuple<ncclComm_t, std::string_view, int>, long>;
    if (is_between_two(call)) return "send" + to_string(counts[{call.communicator, call.kind, call.peer}]++);
    return "collective" + to_string(counts[{call.communicator, "", engine::ALL_RANKS}]++);
}

std::filesystem::path letter(const Transfer& call, const std::string& number, int sender, int receiver) {
    return std::filesystem::path(getenv("EMULATED_GPU_MAIL")) /
           (to_string(call.communicator->id) + "-" + number + "-" + to_string(sender) + "-" + to_string(receiver));
}

void post(const Transfer& call, const std::filesystem::path& path, const char* values) {
    std::string unfinished = path.string() + ".part";
    std::ofstream file(unfinished, std::ios::binary);
    (file << describe(call) << '\n').write(values, part_size(call));
    file.close();
    if (!file) fail("NCCL cannot write " + unfinished);
    std::filesystem::rename(unfinished, path);
}

std::string collect(const Transfer& call, const std::filesystem::path& path) {
    while (!std::filesystem::exists(path)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::ifstream file(path, std::ios::binary);
    std::string theirs, values(part_size(call), 0);
    std::getline(file, theirs);
    if (theirs != describe(call)) fail("NCCL's " + describe(call) + " meets another rank's " + theirs);
    file.read(values.data(), values.size());
    std::filesystem::remove(path);
    return values;
}

std::vector<int> all_ranks(const Transfer& call) {
    std::vector<int> ranks;
    for (int rank = 0; rank < call.communicator->size; rank++) ranks.push_back(rank);
    return ranks;
}

void send(const Transfer& call, const std::string& number, const std::vector<int>& receivers) {
    bool scatters = call.kind == "reduce-scatter" || call.kind == "all-to-all";
    size_t size = part_size(call);
    access({call.input, scatters ? size * receivers.size() : size}, Use::READS, call.stream, call.kind);
    for (int receiver : receivers) {
        const char* part = values_at(call.input) + (scatters ? receiver * size : 0);
        post(call, letter(call, number, call.communicator->rank, receiver), part);
    }
}

void receive(const Transfer& call, const std::string& number, const std::vector<int>& senders) {
    bool reduces = call.kind == "all-reduce" || call.kind == "reduce-scatter";
    size_t size = part_size(call);
    Span output(call.output, reduces ? size : size * senders.size());
    access(output, Use::WRITES, call.stream, call.kind);
    defer(output, call.stream, [=] {
        std::vector<std::string> parts;
        for (int sender : senders) {
            parts.push_back(collect(call, letter(call, number, sender, call.communicator->rank)));
        }
        if (reduces) return reduce(call, parts);
        char* next = values_at(call.output);
        for (const std::string& part : parts) next += part.copy(next, size);
    });
}

}  // namespace

void engine::transfer(const Transfer& call) {
    if (!call.count || muted().depth) return;
    auto locked = lock();
    std::string number = next_number(call);
    if (call.kind == "send") return send(call, number, {call.peer});
    if (call.kind == "receive") return receive(call, number, {call.peer});
    bool has_root = call.peer != ALL_RANKS;
    if (!has_root || call.peer == call.communicator->rank) send(call, number, all_ranks(call));
    receive(call, number, has_root ? std::vector{call.peer} : all_ranks(call));
}
