// What a test can ask of the stand-in, through its environment.
//
//   STANDIN_CARDS       how many there are (1). CUDA's first is the last on the bus
//   STANDIN_NAME        the first card's name
//   STANDIN_CAPABILITY  their compute capability (75)
//   STANDIN_VRAM_MIB    their memory (2048), or each one's in CUDA's order, such as "2048,1024"
//   STANDIN_TAKEN_MIB   what other programs use of it (0)
//   STANDIN_VERSION     CUDA's (12020)
//   STANDIN_MULTIPROCESSORS  each card's (2)
//   STANDIN_COUNT       once a GiB is allocated at one time, kernels are only counted: see counting.cuh
//   STANDIN_PIN_KIB     the most host memory that can be pinned, as under WSL2
//   STANDIN_NO_GRAPHS   no graph can be instantiated
//   STANDIN_HOLD_FILE   while this file exists, whoever starts an upload waits
//   STANDIN_FAULT_FILE  while this file exists, kernels fault, with the code in STANDIN_FAULT_CODE (700)
//   STANDIN_PLANT       faults such as "part:Q4_K matvec,hang:route". A kernel with `part` leaves out its first block,
//                       one with `hang` never ends, and one with `crash` aborts the process
//   STANDIN_BAD_CARD    the one card, in CUDA's order, that has the planted faults and those of the file
//   STANDIN_TRACE       a file that gets a line for each event: the process, the event and its details
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

inline size_t setting(const char* name, size_t otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

// A list's last entry stands for those after it.
inline size_t setting_for(int card, const char* name, size_t otherwise) {
    std::istringstream entries(getenv(name) ? getenv(name) : "");
    for (std::string entry; card-- >= 0 && getline(entries, entry, ',');) otherwise = stoul(entry);
    return otherwise;
}

inline bool file_exists(const char* setting) { return getenv(setting) && access(getenv(setting), F_OK) == 0; }

// The kind of fault that is planted in the kernel, which is named as "module kernel".
inline std::string planted(const std::string& kernel) {
    std::istringstream plants(getenv("STANDIN_PLANT") ? getenv("STANDIN_PLANT") : "");
    for (std::string kind, name; getline(plants, kind, ':') && getline(plants, name, ',');) {
        if (kernel == name || kernel.ends_with(" " + name)) return kind;
    }
    return "";
}

inline void trace(const char* event, const std::string& details = "") {
    static FILE* const file = getenv("STANDIN_TRACE") ? fopen(getenv("STANDIN_TRACE"), "a") : nullptr;
    if (file) fprintf(file, "%d %s %s\n", getpid(), event, details.c_str()), fflush(file);
}
