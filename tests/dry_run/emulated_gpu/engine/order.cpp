// What is known to come before what. Streams, events and the host each have a vector clock.
//
// This is the slowest GPU that there can be: no work is over until the host has waited for it.
#include <algorithm>
#include <list>
#include <map>
#include <vector>

#include "emulator.h"

using namespace emulator;

namespace {

// A place in a stream's work.
struct Moment {
    Stream stream;
    long tick;
};

// For each stream, how much of its work is known to be over.
class Clock {
   public:
    Moment tick(Stream stream) { return {stream, ++ticks_[stream]}; }
    Moment latest(Stream stream) { return {stream, ticks_[stream]}; }

    bool has_passed(Moment moment) const {
        auto entry = ticks_.find(moment.stream);
        return entry != ticks_.end() && moment.tick <= entry->second;
    }

    bool has_passed(const Clock& other) const {
        return std::ranges::all_of(other.ticks_, [&](auto entry) { return has_passed({entry.first, entry.second}); });
    }

    void wait_for(const Clock& other) {
        for (auto [stream, tick] : other.ticks_) ticks_[stream] = std::max(ticks_[stream], tick);
    }

   private:
    std::map<Stream, long> ticks_;
};

struct Access {
    Span span;
    Use use;
    Moment moment;
    std::string name;

    std::string describe() const { return name + (use == Use::WRITES ? " writes" : " reads"); }
};

struct Deferred {
    Span span;
    Moment moment;
    std::function<void()> rest;
};

struct Recorded {
    Clock clock;
    int queries = 0;
};

// A host that asks this often whether an event has happened is waiting for it.
constexpr int QUERIES_THAT_ARE_A_WAIT = 1000;

// Never destroyed: PyTorch still calls CUDA from its own static destructors.
auto& streams = *new std::map<Stream, Clock>;
auto& events = *new std::map<engine::Event, Recorded>;
auto& host = *new Clock;
// Both hold only what the host has not waited for.
auto& accesses = *new std::vector<Access>;
auto& deferred = *new std::list<Deferred>;

// Whatever the host has waited for comes before all that it launches from then on.
Clock& clock_of(Stream stream) {
    Clock& clock = streams[stream];
    clock.wait_for(host);
    return clock;
}

template <typename Condition>
void finish_deferred_if(Condition is_due) {
    deferred.remove_if([&](const Deferred& work) {
        if (!is_due(work)) return false;
        work.rest();
        return true;
    });
}

void host_waits_for(const Clock& clock) {
    muted().host_waits++;
    host.wait_for(clock);
    finish_deferred_if([](const Deferred& work) { return host.has_passed(work.moment); });
    std::erase_if(accesses, [](const Access& earlier) { return host.has_passed(earlier.moment); });
}

}  // namespace

void emulator::access(Span span, Use use, Stream stream, std::string_view name) {
    if (!span.size) return;
    auto locked = lock();
    Clock& clock = clock_of(stream);
    Access now{span, use, clock.tick(stream), std::string(name)};
    std::erase_if(accesses, [&](const Access& earlier) {
        if (!span.overlaps(earlier.span)) return false;
        bool is_ordered = clock.has_passed(earlier.moment);
        if (!is_ordered && (use == Use::WRITES || earlier.use == Use::WRITES)) {
            fail("there is a race: " + now.describe() + " what " + earlier.describe() + " on another stream");
        }
        // It can be forgotten if all that would race with it races with this one too.
        return is_ordered && span.covers(earlier.span) && (use == Use::WRITES || earlier.use == Use::READS);
    });
    accesses.push_back(std::move(now));
    finish_deferred(span);
}

void emulator::defer(Span span, Stream stream, std::function<void()> rest) {
    auto locked = lock();
    deferred.push_back({span, streams[stream].latest(stream), std::move(rest)});
}

void emulator::finish_deferred(Span span) {
    auto locked = lock();
    finish_deferred_if([&](const Deferred& work) { return span.overlaps(work.span); });
}

void engine::record(Event event, Stream stream) {
    auto locked = lock();
    events[event] = {clock_of(stream)};
}

void engine::stream_waits(Stream stream, Event event) {
    auto locked = lock();
    clock_of(stream).wait_for(events[event].clock);
}

bool engine::has_happened(Event event) {
    auto locked = lock();
    Recorded& recorded = events[event];
    if (++recorded.queries == QUERIES_THAT_ARE_A_WAIT) host_waits_for(recorded.clock);
    return host.has_passed(recorded.clock);
}

void engine::host_waits_for_event(Event event) {
    auto locked = lock();
    host_waits_for(events[event].clock);
}

void engine::host_waits_for_stream(Stream stream) {
    auto locked = lock();
    host_waits_for(streams[stream]);
}

void engine::host_waits_for_device() {
    auto locked = lock();
    for (auto& [stream, clock] : streams) host_waits_for(clock);
}
