// What runs in the place of three kernels when they are only counted. The others do nothing, and VRAM stays untouched
// but for tables and routing, so a model of any size fits. Each runs once for its whole grid.
#pragma once

#include <random>
#include <set>

#include "routing.cuh"
#include "settings.h"

bool is_pinned(const void* address);

#define MODULE "counting"
namespace counting {

// As the latest `route` was told.
u32 experts;

// The results that the host gets are all zeros.
KERNEL(copy, 256, 1, uint4* to, const uint4* from, u32 count) {
    constexpr size_t LARGEST_TABLE = 1 << 20;
    const size_t bytes = count * sizeof(uint4);
    if (is_pinned(to)) return trace("result", std::to_string(bytes)), void(memset(to, 0, bytes));
    if (!is_pinned(from)) return;
    trace("input", std::to_string(bytes));
    if (bytes <= LARGEST_TABLE) memcpy(to, from, bytes);
}

// Every expert is as likely as any other.
KERNEL(route, 256, 1, Route r) {
    static std::mt19937 random(1);
    experts = r.experts;
    trace("route", std::to_string(gridDim.x));
    for (u32 row = 0; row < gridDim.x; row++) {
        std::set<u32> chosen;
        while (chosen.size() < r.top_k) chosen.insert(random() % r.experts);
        RoutedExpert* routed = r.routed + row * r.top_k;
        for (const u32 expert : chosen) *routed++ = {expert, 1.0f / r.top_k};
        if (row >= r.first_logged) std::copy(routed - r.top_k, routed, r.log + (row - r.first_logged) * r.top_k);
        if (r.signals) r.signals[row] = 1;
    }
    if (r.signals) trace("shared", std::to_string(size_t(gridDim.x) * r.width * sizeof(float)));
}

// Traces how many experts the GPU has, and how many of the chosen ones it has left to the CPU.
KERNEL(sum_experts, 256, 1, ExpertSum s) {
    std::set<u32> left;
    for (u32 at = 0; at < gridDim.y * s.top_k; at++) {
        if (!s.table[s.routed[at].expert]) left.insert(s.routed[at].expert);
    }
    if (!left.empty() && !s.from_host) die("nobody has computed some experts");
    trace("left", std::to_string(left.size()));
    trace("held", std::to_string(std::count_if(s.table, s.table + experts, [](u64 address) { return address; })));
    if (s.from_host) trace("shared", std::to_string(size_t(gridDim.y) * s.width * sizeof(float)));
}

}  // namespace counting
#undef MODULE
