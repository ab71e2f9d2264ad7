// Each warp runs as far as it can before the next, and blocks run backwards, so that a missing barrier shows.
#include "threads.h"

#include <sys/mman.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

Dim threadIdx, blockIdx, blockDim, gridDim;
void* block_memory;

void die(const std::string& problem) {
    fprintf(stderr, "stand-in driver: %s\n", problem.c_str());
    abort();
}

constexpr size_t PAGE = 4096;

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

void* allocate_guarded(size_t bytes) {
    constexpr int FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    auto* first = static_cast<u8*>(mmap(nullptr, whole_pages(bytes) + 2 * PAGE, PROT_NONE, FLAGS, -1, 0));
    if (first == MAP_FAILED) die("out of memory");
    u8* start = first + PAGE + whole_pages(bytes) - bytes;
    return allow_access(start, bytes, true), start;
}

void allow_access(const void* start, size_t bytes, bool is_allowed) {
    void* first = reinterpret_cast<void*>(u64(start) / PAGE * PAGE);
    if (mprotect(first, whole_pages(bytes), is_allowed ? PROT_READ | PROT_WRITE : PROT_NONE)) die("out of memory");
}

// The addresses are never used again, so that a late access faults.
void free_guarded(void* start, size_t bytes) {
    u8* first = static_cast<u8*>(start) + bytes - whole_pages(bytes);
    mmap(first, whole_pages(bytes), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// swapcontext would make a system call each time.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
    .text
switch_stack:
    .irp r, rbx, rbp, r12, r13, r14, r15
    push %\r
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp r, r15, r14, r13, r12, rbp, rbx
    pop %\r
    .endr
    pop %rcx
    jmp *%rcx
)");

namespace {

enum class State { READY, EXCHANGING, AT_BARRIER, DONE };

struct Fiber {
    void* stack_pointer;
    State state;
    u32 exchanges;
};

// An odd number of cache lines, so that the stacks' tops do not all fall into one set.
constexpr size_t STACK_BYTES = (32 << 10) + 320, MOST_EXCHANGED = 96;
alignas(64) u8 stacks[1024][STACK_BYTES], mailboxes[2][32 * MOST_EXCHANGED];
Fiber fibers[1024];
void* scheduler;
const std::function<void()>* body;
thread_local bool in_kernel;
bool has_faulted;

void yield(State state) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.state = state;
    switch_stack(&fiber.stack_pointer, scheduler);
}

// A GPU reports a kernel's wrong address, and the process lives on.
void on_wrong_address(int number) {
    if (!in_kernel) return void(signal(number, SIG_DFL));
    has_faulted = true;
    yield(State::DONE);
}

void start_thread() {
    (*body)();
    yield(State::DONE);
}

void run_warp(u32 first) {
    for (u32 exchanging = 32; exchanging > 0;) {
        exchanging = 0;
        for (u32 thread = first + 32; thread-- > first;) {
            if (fibers[thread].state == State::DONE) continue;
            threadIdx.x = thread;
            switch_stack(&scheduler, fibers[thread].stack_pointer);
            if (has_faulted) return;
            exchanging += fibers[thread].state == State::EXCHANGING;
        }
        if (exchanging % 32 != 0) die("only some lanes of a warp came to a shuffle");
    }
}

void run_block() {
    for (u32 thread = 0; thread < blockDim.x; thread++) {
        auto** top = reinterpret_cast<void**>(stacks[thread] + STACK_BYTES) - 2;
        *top = reinterpret_cast<void*>(start_thread);
        fibers[thread] = {top - 6, State::READY, 0};
    }
    for (u32 waiting = blockDim.x; waiting > 0;) {
        for (u32 first = 0; first < blockDim.x && !has_faulted; first += 32) run_warp(first);
        if (has_faulted) return;
        waiting = 0;
        for (u32 thread = 0; thread < blockDim.x; thread++) waiting += fibers[thread].state == State::AT_BARRIER;
        if (waiting % blockDim.x != 0) die("only some threads of a block came to a barrier");
    }
}

}  // namespace

void pass_barrier() { yield(State::AT_BARRIER); }

const void* exchange_bytes(const void* own, size_t bytes) {
    // A quick lane may fill the next mailbox while a slow one still reads this.
    u8* mailbox = mailboxes[fibers[threadIdx.x].exchanges++ % 2];
    memcpy(mailbox + threadIdx.x % 32 * bytes, own, bytes);
    yield(State::EXCHANGING);
    return mailbox;
}

bool run_grid(const Grid& grid, bool skip_first_block, const std::function<void()>& thread) {
    constexpr size_t MOST_SHARED = 48 << 10;
    static u8* const shared_end = static_cast<u8*>(allocate_guarded(MOST_SHARED)) + MOST_SHARED;
    struct sigaction action = {};
    action.sa_handler = on_wrong_address, action.sa_flags = SA_NODEFER;
    // The build traps on a misaligned access with an illegal instruction.
    for (const int number : {SIGSEGV, SIGILL}) sigaction(number, &action, nullptr);

    const Dim blocks = grid.blocks;
    gridDim = blocks, blockDim = {grid.threads, 1, 1}, body = &thread, in_kernel = true;
    for (u64 block = u64(blocks.x) * blocks.y * blocks.z; block-- > skip_first_block && !has_faulted;) {
        blockIdx = {u32(block % blocks.x), u32(block / blocks.x % blocks.y), u32(block / blocks.x / blocks.y)};
        block_memory = memset(shared_end - grid.shared_bytes, 0xff, grid.shared_bytes);
        run_block();
    }
    in_kernel = false;
    return !has_faulted;
}
