// Runs a kernel on the host, with a fiber for each CUDA thread.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <tuple>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct Dim {
    u32 x, y, z;
};

extern Dim threadIdx, blockIdx, blockDim, gridDim;
extern void* block_memory;

// For what would be silent corruption or a hang on a GPU.
[[noreturn]] void die(const std::string& problem);

// Followed at once by a page that may not be touched. It takes no RAM until it is used.
void* allocate_guarded(size_t bytes);
void allow_access(const void* start, size_t bytes, bool is_allowed);
void free_guarded(void* start, size_t bytes);

void pass_barrier();
// Waits for the other lanes of the warp, and returns what all 32 gave.
const void* exchange_bytes(const void* own, size_t bytes);

template <class T> const T* exchange(const T& own) { return static_cast<const T*>(exchange_bytes(&own, sizeof own)); }

struct Grid {
    Dim blocks;
    u32 threads;
    size_t shared_bytes;
};

// False if a thread used an address that is not mapped, or not aligned.
bool run_grid(const Grid& grid, bool skip_first_block, const std::function<void()>& thread);

struct Kernel {
    u32 max_threads;
    // Binds packed parameters. Empty if they are not as long as the kernel's.
    std::function<std::function<void()>(const u8*, size_t)> bind;
};

void register_kernel(const char* module, const char* name, Kernel kernel);

struct Registration {
    template <class... Parameters>
    Registration(const char* module, const char* name, u32 threads, void (*run)(Parameters...)) {
        const auto bind = [run](const u8* packed, size_t bytes) -> std::function<void()> {
            std::tuple<Parameters...> values;
            size_t at = 0;
            const auto take = [&]<class T>(T& value) {
                at = (at + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
                if (at <= bytes) memcpy(&value, packed + at - sizeof(T), sizeof(T));
            };
            std::apply([&](auto&... value) { (take(value), ...); }, values);
            if (at != bytes) return {};
            return [run, values] { std::apply(run, values); };
        };
        register_kernel(module, name, {threads, bind});
    }
};
