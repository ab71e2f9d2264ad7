// A stand-in for libcuda.so, for tests; settings.h lists what they can ask of it. A stream's work is put off until
// something waits for it, so that a missing event shows, and so does a source that is freed before it is copied.
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "settings.h"
#include "threads.h"

namespace {

enum Result : u32 {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700
};

// As on Turing.
constexpr size_t MULTIPROCESSOR_SHARED_BYTES = 64 << 10, BLOCK_SHARED_BYTES = 48 << 10;
// The driver copies pageable memory through a pinned buffer of its own.
constexpr size_t OWN_PINNED_BYTES = 1 << 20;

int version() { return setting("STANDIN_VERSION", 12020); }
size_t graph_node_bytes() { return version() < 12040 ? 64 << 10 : 8 << 10; }

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;
using Graph = std::vector<Work>;

using Ranges = std::map<const u8*, size_t>;

// Each has one context, which is this.
struct Card {
    int ordinal;
    Ranges vram = {};
    size_t vram_used = 0, graph_nodes = 0;
    Result fault = SUCCESS;

    size_t vram_total() const { return setting_for(ordinal, "STANDIN_VRAM_MIB", 2048) << 20; }
    bool is_bad() const { return int(setting("STANDIN_BAD_CARD", ordinal)) == ordinal; }

    size_t vram_free() const {
        return vram_total() - (setting("STANDIN_TAKEN_MIB", 0) << 20) - vram_used - graph_nodes * graph_node_bytes();
    }

    // Only the card whose work is running can be reached, so another's pointers fault.
    void activate() {
        static Card* active;
        if (active == this) return;
        if (active) active->allow(false);
        (active = this)->allow(true);
    }

    void allow(bool is_allowed) const {
        for (const auto& [start, bytes] : vram) allow_access(start, bytes, is_allowed);
    }
};

struct Stream {
    Card* card;
    std::deque<Work> pending = {};
    u64 done = 0;
    bool has_kernels = false;
    Graph* capture = nullptr;

    u64 end() const { return done + pending.size(); }
    void add(Work work) { capture ? capture->push_back(work) : pending.push_back(work); }

    void run_to(u64 place) {
        while (done < place) {
            card->activate();
            pending.front()();
            pending.pop_front(), done++;
        }
    }
};

struct Event {
    Stream* stream = nullptr;
    u64 place = 0;
    std::shared_ptr<Clock::time_point> time = nullptr;
    bool is_awaited = false;

    // The host waits for a kernel, however often it asks.
    void note_wait() {
        if (stream && stream->has_kernels && !std::exchange(is_awaited, true)) trace("wait");
    }

    void reach() const {
        if (stream) stream->run_to(place);
    }
};

struct Module {
    Card* card;
    std::string ptx;
};

struct Function {
    Card* card;
    std::string name;
    Kernel kernel;
    size_t shared_bytes;
};

std::map<int, Card> all_cards;
Ranges pinned;
size_t pinned_used;
bool is_counting;
std::mutex mutex;
thread_local Card* context;

// Held by each call that needs a context.
struct Call {
    std::lock_guard<std::mutex> guard{mutex};
    Call() {
        if (!context) die("a thread without a context has called the driver");
    }
};

Result fault() { return context ? context->fault : SUCCESS; }

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

int cards() { return setting("STANDIN_CARDS", 1); }
bool can_pin(size_t bytes) { return pinned_used + bytes <= setting("STANDIN_PIN_KIB", 1ull << 40) << 10; }

bool holds(const Ranges& ranges, const u8* start, size_t bytes) {
    auto after = ranges.upper_bound(start);
    return after != ranges.begin() && (--after, start + bytes <= after->first + after->second);
}

size_t allocate(Ranges& ranges, u8** start, size_t bytes, size_t alignment) {
    bytes = (bytes + alignment - 1) / alignment * alignment;
    *start = static_cast<u8*>(allocate_guarded(bytes));
    if (!is_counting) memset(*start, 0xff, bytes);
    return ranges[*start] = bytes;
}

size_t forget(Ranges& ranges, const u8* start) {
    if (!ranges.contains(start)) die("memory was given back that the driver does not hold");
    return ranges.extract(start).mapped();
}

size_t release(Ranges& ranges, u8* start) {
    const size_t bytes = forget(ranges, start);
    return free_guarded(start, bytes), bytes;
}

// The arrays that are declared as `.shared .align 4 .b8 name[bytes];`, and named in the kernel's body.
size_t static_shared_bytes(const std::string& ptx, size_t entry) {
    const std::string_view body = std::string_view(ptx).substr(entry, ptx.find(".entry ", entry + 1) - entry);
    size_t bytes = 0;
    for (size_t at = 0; (at = ptx.find("\n.shared .align ", at + 1)) != ptx.npos;) {
        const size_t name = ptx.find(".b8 ", at) + 4, size = ptx.find('[', name);
        if (body.find(ptx.substr(name, size - name) + ";") != body.npos) bytes += atol(&ptx[size + 1]);
    }
    return bytes;
}

// `thread` may be empty.
void count(const Function& function, const Grid& grid, const Work& thread) {
    trace("kernel", function.name + " " + std::to_string(function.card->ordinal));
    gridDim = grid.blocks;
    if (thread) thread();
}

void run(const Function& function, const Grid& grid, const Work& thread) {
    Card& card = *function.card;
    const std::string& name = function.name;
    trace("kernel", name + " " + std::to_string(card.ordinal));
    if (card.is_bad() && file_exists("STANDIN_FAULT_FILE")) {
        card.fault = Result(setting("STANDIN_FAULT_CODE", ILLEGAL_ADDRESS));
    }
    if (card.fault != SUCCESS) return;
    const std::string plant = card.is_bad() ? planted(name) : "";
    if (plant == "crash") die("a planted crash in " + name);
    while (plant == "hang") pause();
    if (run_grid(grid, plant == "part", thread)) return;
    fprintf(stderr, "stand-in driver: %s used a wrong address\n", name.c_str());
    card.fault = ILLEGAL_ADDRESS;
}

template <class T> Result give(T* to, T value) { return *to = value, fault(); }
template <class T> Result destroy(T* object) { return delete object, fault(); }

}  // namespace

bool is_pinned(const void* address) { return holds(pinned, static_cast<const u8*>(address), 1); }

void register_kernel(const char* module, const char* name, Kernel kernel) {
    kernels()[std::string(module) + " " + name] = kernel;
}

#pragma GCC visibility push(default)
extern "C" {

Result cuInit(u32) { return cards() > 0 ? SUCCESS : NO_DEVICE; }
Result cuDriverGetVersion(int* found) { return give(found, version()); }
Result cuDeviceGetCount(int* count) { return give(count, cards()); }
Result cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }

Result cuDeviceGetName(char* name, int, int device) {
    const char* first = getenv("STANDIN_NAME") ? getenv("STANDIN_NAME") : "Stand-in";
    return strcpy(name, device == 0 ? first : "Slow stand-in"), fault();
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
    const int capability = setting("STANDIN_CAPABILITY", 75);
    const std::map<int, int> known = {
        {16, setting("STANDIN_MULTIPROCESSORS", 2)},
        {33, cards() - device},             // PCI bus
        {34, 0},                            // PCI device
        {36, 1000},                         // the memory's clock
        {37, 64},                           // and its width
        {50, 0},                            // PCI domain
        {75, capability / 10},              // major
        {76, capability % 10},              // minor
        {81, MULTIPROCESSOR_SHARED_BYTES},  // shared memory
    };
    return give(value, known.at(attribute));
}

Result cuDevicePrimaryCtxRetain(Card** card, int device) {
    trace("context", std::to_string(device));
    return *card = &all_cards.try_emplace(device, Card{device}).first->second, SUCCESS;
}

Result cuDevicePrimaryCtxRelease_v2(int) {
    return trace("release", std::to_string(pinned_used)), context = nullptr, SUCCESS;
}
Result cuCtxSetCurrent(Card* card) { return context = card, SUCCESS; }

Result cuGetErrorString(Result error, const char** text) {
    const std::map<Result, const char*> known = {{INVALID_VALUE, "invalid argument"},
                                                 {OUT_OF_MEMORY, "out of memory"},
                                                 {NO_DEVICE, "no CUDA-capable device is detected"},
                                                 {NOT_FOUND, "named symbol not found"},
                                                 {ILLEGAL_ADDRESS, "an illegal memory access was encountered"}};
    *text = known.contains(error) ? known.at(error) : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
    Call call;
    return *free = context->vram_free(), give(total, context->vram_total());
}

Result cuMemAlloc_v2(u8** start, size_t bytes) {
    Call call;
    if (bytes + 255 > context->vram_free()) return OUT_OF_MEMORY;
    if (getenv("STANDIN_COUNT") && bytes >= 1 << 30) is_counting = true;
    context->activate();
    return context->vram_used += allocate(context->vram, start, bytes, 256), fault();
}

Result cuMemFree_v2(u8* start) {
    Call call;
    return context->vram_used -= release(context->vram, start), fault();
}

Result cuMemHostAlloc(u8** start, size_t bytes, u32) {
    Call call;
    if (!can_pin(bytes)) return OUT_OF_MEMORY;
    trace("pin", std::to_string(bytes));
    return pinned_used += allocate(pinned, start, bytes, 16), fault();
}

Result cuMemFreeHost(u8* start) {
    Call call;
    return pinned_used -= release(pinned, start), fault();
}

Result cuMemHostRegister_v2(u8* start, size_t bytes, u32) {
    Call call;
    if (!can_pin(bytes)) return OUT_OF_MEMORY;
    if (holds(pinned, start, 1)) die("memory was registered twice");
    trace("register", std::to_string(bytes));
    return pinned_used += pinned[start] = bytes, SUCCESS;
}

Result cuMemHostUnregister(u8* start) {
    Call call;
    return pinned_used -= forget(pinned, start), fault();
}

Result cuMemcpyHtoDAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) {
    while (file_exists("STANDIN_HOLD_FILE")) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    Call call;
    if (!holds(context->vram, to, bytes) || stream->card != context || stream->capture) return INVALID_VALUE;
    const bool is_pinned = holds(pinned, from, bytes);
    if (!is_pinned && !can_pin(OWN_PINNED_BYTES)) return OUT_OF_MEMORY;
    trace(is_pinned ? "upload" : "pageable-upload", std::to_string(bytes));
    if (is_counting) return fault();
    return stream->add([=] { memcpy(to, from, bytes); }), fault();
}

Result cuMemcpyDtoHAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) {
    Call call;
    if (!holds(context->vram, from, bytes) || stream->card != context || stream->capture) return INVALID_VALUE;
    if (!holds(pinned, to, bytes) && !can_pin(OWN_PINNED_BYTES)) return OUT_OF_MEMORY;
    trace("download", std::to_string(bytes));
    if (is_counting) return fault();
    return stream->add([=] { memcpy(to, from, bytes); }), fault();
}

Result cuStreamCreate(Stream** stream, u32) {
    Call call;
    return give(stream, new Stream{context});
}

// Events may still name it.
Result cuStreamDestroy_v2(Stream*) {
    Call call;
    return trace("stream-end"), fault();
}

Result cuStreamWaitEvent(Stream* stream, Event* event, u32) {
    Call call;
    return stream->add([then = *event] { then.reach(); }), fault();
}

Result cuEventCreate(Event** event, u32) {
    Call call;
    return give(event, new Event);
}

Result cuEventDestroy_v2(Event* event) {
    Call call;
    return destroy(event);
}

Result cuEventRecord(Event* event, Stream* stream) {
    Call call;
    const auto time = std::make_shared<Clock::time_point>();
    stream->add([=] { *time = Clock::now(); });
    return give(event, {stream, stream->end(), time});
}

Result cuEventSynchronize(Event* event) {
    Call call;
    return event->note_wait(), event->reach(), fault();
}

// Each question lets one piece of work run, so that a host that does not wait for a kernel's signal reads stale values.
Result cuEventQuery(Event* event) {
    Call call;
    event->note_wait();
    if (!event->stream || event->stream->done >= event->place) return fault();
    event->stream->run_to(event->stream->done + 1);
    return fault() == SUCCESS ? NOT_READY : fault();
}

Result cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    Call call;
    if (!start->stream || !end->stream || end->stream->done < end->place) return INVALID_VALUE;
    return give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
}

Result cuModuleLoadData(Module** module, const char* ptx) {
    Call call;
    const size_t target = atol(strstr(ptx, ".target sm_") + 11);
    if (target > setting("STANDIN_CAPABILITY", 75)) return INVALID_PTX;
    trace("module", std::string(ptx + 3, strchr(ptx, ':')) + " " + std::to_string(target));
    return give(module, new Module{context, ptx});
}

// The PTX names its module in its first line.
Result cuModuleGetFunction(Function** function, const Module* module, const char* name) {
    Call call;
    const std::string* ptx = &module->ptx;
    const auto found = kernels().find(ptx->substr(3, ptx->find(':') - 3) + " " + name);
    const size_t entry = ptx->find(".entry " + std::string(name) + "(");
    if (found == kernels().end() || entry == ptx->npos) return NOT_FOUND;
    return give(function, new Function{module->card, found->first, found->second, static_shared_bytes(*ptx, entry)});
}

Result cuFuncGetAttribute(int* value, int attribute, const Function* function) {
    Call call;
    return attribute == 1 ? give<int>(value, function->shared_bytes) : INVALID_VALUE;
}

Result cuLaunchKernel(const Function* function, u32 x, u32 y, u32 z, u32 threads, u32 height, u32 depth,
                      u32 shared_bytes, Stream* stream, void**, void** extra) {
    Call call;
    if (function->card != context || stream->card != context) return INVALID_HANDLE;
    const auto bind = [&](const Kernel& kernel) {
        return kernel.bind(static_cast<const u8*>(extra[1]), *static_cast<size_t*>(extra[3]));
    };
    const Work thread = bind(function->kernel);
    const size_t all_shared_bytes = function->shared_bytes + shared_bytes;
    const bool grid_fits = x && y && z && x < 1u << 31 && y < 1 << 16 && z < 1 << 16;
    const bool block_fits = threads && threads % 32 == 0 && threads <= function->kernel.max_threads &&
                            height * depth == 1 && all_shared_bytes <= BLOCK_SHARED_BYTES;
    if (!thread || !grid_fits || !block_fits) return INVALID_VALUE;
    const Grid grid = {{x, y, z}, threads, shared_bytes};
    trace("launch", function->name + " " + std::to_string(all_shared_bytes) + " " + std::to_string(context->ordinal));
    stream->has_kernels = true;
    if (!is_counting) return stream->add([=] { run(*function, grid, thread); }), fault();
    const auto twin = kernels().find("counting" + function->name.substr(function->name.find(' ')));
    const Work counted = twin == kernels().end() ? Work() : bind(twin->second);
    return stream->add([=] { count(*function, grid, counted); }), fault();
}

Result cuStreamBeginCapture_v2(Stream* stream, int) {
    Call call;
    return give(&stream->capture, new Graph);
}

Result cuStreamEndCapture(Stream* stream, Graph** graph) {
    Call call;
    return give(graph, std::exchange(stream->capture, nullptr));
}

Result cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, u64) {
    Call call;
    if (getenv("STANDIN_NO_GRAPHS") || graph->size() * graph_node_bytes() > context->vram_free()) {
        return trace("graph-refused"), OUT_OF_MEMORY;
    }
    context->graph_nodes += graph->size();
    trace("graph", std::to_string(context->vram_total() - context->vram_free()));
    return give(runnable, new Graph(*graph));
}

Result cuGraphDestroy(Graph* graph) {
    Call call;
    return destroy(graph);
}

Result cuGraphExecDestroy(Graph* graph) {
    Call call;
    return context->graph_nodes -= graph->size(), trace("graph-end"), destroy(graph);
}

Result cuGraphLaunch(Graph* graph, Stream* stream) {
    Call call;
    trace("graph-launch");
    for (const Work& work : *graph) stream->add(work);
    return fault();
}
}
#pragma GCC visibility pop
