// A stand-in for libcuda.so, for tests. A stream's work is put off until something waits for it, so that a missing
// event shows.
//
//   STANDIN_VRAM_MIB     the card's memory (512)
//   STANDIN_CAPABILITY   its compute capability (75)
//   STANDIN_NO_PINNING   cuMemHostRegister fails
//   STANDIN_FAULT_FILE   while this file exists, kernels fault
//   STANDIN_SKIP_KERNEL  this kernel does nothing
//   STANDIN_EAGER_COPIES uploads run as early as they may, and not as late
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "threads.h"

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700
};

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
    std::deque<Work> pending;
    u64 done = 0;
    Graph* capture = nullptr;

    u64 end() const { return done + pending.size(); }
    void add(Work work) { capture ? capture->push_back(work) : pending.push_back(work); }

    void run_to(u64 place) {
        while (done < place) {
            pending.front()();
            pending.pop_front(), done++;
        }
    }
};

struct Event {
    Stream* stream = nullptr;
    u64 place = 0;
    bool asked = false;

    void reach() const {
        if (stream) stream->run_to(place);
    }
};

using Ranges = std::map<const u8*, size_t>;

Ranges vram, pinned;
size_t vram_used;
Result fault = SUCCESS;

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

size_t setting(const char* name, size_t otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
size_t vram_total() { return setting("STANDIN_VRAM_MIB", 512) << 20; }

bool holds(const Ranges& ranges, const u8* start, size_t bytes) {
    auto after = ranges.upper_bound(start);
    return after != ranges.begin() && (--after, start + bytes <= after->first + after->second);
}

Result allocate(Ranges& ranges, u8** start, size_t bytes, size_t alignment) {
    bytes = (bytes + alignment - 1) / alignment * alignment;
    ranges[*start = static_cast<u8*>(allocate_guarded(bytes))] = bytes;
    return fault;
}

Result release(Ranges& ranges, u8* start) {
    free_guarded(start, ranges.at(start));
    ranges.erase(start);
    return fault;
}

template <class T> Result give(T* to, T value) { return *to = value, fault; }
template <class T> Result destroy(T* object) { return delete object, fault; }

}  // namespace

void register_kernel(const char* module, const char* name, Kernel kernel) {
    kernels()[std::string(module) + " " + name] = kernel;
}

#pragma GCC visibility push(default)
extern "C" {

Result cuInit(u32) { return SUCCESS; }
Result cuDriverGetVersion(int* version) { return give(version, 12020); }
Result cuDeviceGetCount(int* count) { return give(count, 1); }
Result cuDeviceGet(int* device, int number) { return give(device, number); }
Result cuDeviceGetName(char* name, int, int) { return strcpy(name, "Stand-in"), fault; }
Result cuDevicePrimaryCtxRetain(void** context, int) { return give<void*>(context, &vram); }
Result cuCtxSetCurrent(void*) { return fault; }

Result cuDeviceGetAttribute(int* value, int attribute, int) {
    const int capability = setting("STANDIN_CAPABILITY", 75);
    // Multiprocessors, the memory's clock and width, and the capability's two parts.
    const std::map<int, int> known = {{16, 2}, {36, 1000}, {37, 64}, {75, capability / 10}, {76, capability % 10}};
    return give(value, known.at(attribute));
}

Result cuGetErrorString(Result error, const char** text) {
    *text = error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : "the stand-in refuses this";
    return SUCCESS;
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
    return *free = vram_total() - vram_used, give(total, vram_total());
}

Result cuMemAlloc_v2(u8** start, size_t bytes) {
    if (vram_used + bytes > vram_total()) return OUT_OF_MEMORY;
    allocate(vram, start, bytes, 256);
    return vram_used += vram.at(*start), fault;
}

Result cuMemFree_v2(u8* start) { return vram_used -= vram.at(start), release(vram, start); }
Result cuMemHostAlloc(u8** start, size_t bytes, u32) { return allocate(pinned, start, bytes, 16); }
Result cuMemFreeHost(u8* start) { return release(pinned, start); }

Result cuMemHostRegister_v2(u8* start, size_t bytes, u32) {
    return getenv("STANDIN_NO_PINNING") ? OUT_OF_MEMORY : (pinned[start] = bytes, fault);
}

Result cuMemcpyHtoDAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) {
    if (!holds(vram, to, bytes) || stream->capture) return INVALID_VALUE;
    if (holds(pinned, from, bytes))
        stream->add([=] { memcpy(to, from, bytes); });
    else
        stream->add([to, staged = std::vector(from, from + bytes)] { memcpy(to, staged.data(), staged.size()); });
    if (getenv("STANDIN_EAGER_COPIES")) stream->run_to(stream->end());
    return fault;
}

Result cuMemcpyDtoHAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) {
    if (!holds(vram, from, bytes) || stream->capture) return INVALID_VALUE;
    return stream->add([=] { memcpy(to, from, bytes); }), fault;
}

Result cuStreamCreate(Stream** stream, u32) { return give(stream, new Stream); }
// Events may still name it.
Result cuStreamDestroy_v2(Stream*) { return fault; }
Result cuStreamSynchronize(Stream* stream) { return stream->run_to(stream->end()), fault; }
Result cuStreamWaitEvent(Stream* stream, Event* event, u32) {
    return stream->add([then = *event] { then.reach(); }), fault;
}

Result cuEventCreate(Event** event, u32) { return give(event, new Event); }
Result cuEventDestroy_v2(Event* event) { return destroy(event); }
Result cuEventRecord(Event* event, Stream* stream) { return give(event, {stream, stream->end()}); }
Result cuEventSynchronize(Event* event) { return event->reach(), fault; }
Result cuEventQuery(Event* event) { return std::exchange(event->asked, true) ? cuEventSynchronize(event) : NOT_READY; }

Result cuModuleLoadData(std::string** module, const char* ptx) { return give(module, new std::string(ptx)); }

// The PTX names its module in its first line.
Result cuModuleGetFunction(void** function, const std::string* ptx, const char* name) {
    const auto found = kernels().find(ptx->substr(3, ptx->find(':') - 3) + " " + name);
    if (found == kernels().end() || ptx->find(".entry " + std::string(name) + "(") == ptx->npos) return NOT_FOUND;
    return give<void*>(function, &*found);
}

Result cuLaunchKernel(const std::pair<const std::string, Kernel>* function, u32 x, u32 y, u32 z, u32 threads,
                      u32 height, u32 depth, u32 shared_bytes, Stream* stream, void**, void** extra) {
    const auto& [name, kernel] = *function;
    const Work thread = kernel.bind(static_cast<const u8*>(extra[1]), *static_cast<size_t*>(extra[3]));
    const bool fits = x && y && z && x < 1u << 31 && y < 1 << 16 && z < 1 << 16 && shared_bytes <= 48 << 10;
    if (!thread || !fits || !threads || threads % 32 || threads > kernel.most_threads || height * depth != 1) {
        return INVALID_VALUE;
    }
    const char *skipped = getenv("STANDIN_SKIP_KERNEL"), *trigger = getenv("STANDIN_FAULT_FILE");
    if (skipped && name.ends_with(skipped)) return fault;
    stream->add([=] {
        if (trigger && access(trigger, F_OK) == 0) fault = ILLEGAL_ADDRESS;
        if (fault == SUCCESS) run_grid({x, y, z}, threads, shared_bytes, thread);
    });
    return fault;
}

Result cuStreamBeginCapture_v2(Stream* stream, int) { return give(&stream->capture, new Graph); }
Result cuStreamEndCapture(Stream* stream, Graph** graph) {
    return give(graph, std::exchange(stream->capture, nullptr));
}
Result cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, u64) { return give(runnable, new Graph(*graph)); }
Result cuGraphDestroy(Graph* graph) { return destroy(graph); }
Result cuGraphExecDestroy(Graph* graph) { return destroy(graph); }

Result cuGraphLaunch(Graph* graph, Stream* stream) {
    for (const Work& work : *graph) stream->add(work);
    return fault;
}
}
#pragma GCC visibility pop
