// A libvulkan.so.1 in front of the real one, which makes lavapipe look like a graphics card. Lavapipe runs every
// kernel.
//
//   DISGUISE_KINDS           each card's, such as "integrated,discrete" (discrete). A discrete one has VRAM that the
//   host
//                            cannot map, and a queue for transfers
//   DISGUISE_VRAM_MIB        their memory (2048). Going past it loses the device, as it can with RADV
//   DISGUISE_ALLOCATION_MIB  the most that one allocation may have (2047)
//   DISGUISE_VENDOR          their vendor's number on the PCI bus
//   DISGUISE_LACKS           extensions that they do not have, or shaderInt64
//   DISGUISE_LOST_FILE       while this file exists, a submission loses the device
//   DISGUISE_LEAK            buffers are not destroyed, which the validation layers must report
//   DISGUISE_TRACE           a file that gets a line for each event, as from the CUDA stand-in
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace {

const auto look_up = (PFN_vkGetInstanceProcAddr)dlsym(dlopen(REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr");
VkInstance instance;
VkPhysicalDevice lavapipe;
#define REAL(name) ((PFN_vk##name)look_up(instance, "vk" #name))

std::string text(const char* name, const char* otherwise = "") { return getenv(name) ? getenv(name) : otherwise; }
size_t mebibytes(const char* name, const char* otherwise) { return stoul(text(name, otherwise)) << 20; }
bool lacks(const char* name) { return text("DISGUISE_LACKS").find(name) != std::string::npos; }

void trace(const char* event, size_t amount) {
    static FILE* const file = getenv("DISGUISE_TRACE") ? fopen(getenv("DISGUISE_TRACE"), "a") : nullptr;
    if (file && amount) fprintf(file, "%d %s %zu\n", getpid(), event, amount), fflush(file);
}

// A card's handle is its address.
struct Card {
    std::string kind;
    size_t used_bytes = 0;
    bool is_discrete() const { return kind == "discrete"; }
};

std::vector<Card> cards = [] {
    std::vector<Card> found;
    std::istringstream kinds(text("DISGUISE_KINDS", "discrete"));
    for (std::string kind; getline(kinds, kind, ',');) found.push_back({kind});
    return found;
}();

Card& card(VkPhysicalDevice handle) { return *(Card*)handle; }

struct Work {
    size_t dispatches = 0, uploaded_bytes = 0;
};

std::mutex mutex;
std::atomic<bool> is_lost;
std::map<VkDevice, Card*> open_cards;
std::map<VkDeviceMemory, size_t> vram;
std::map<VkBuffer, bool> is_in_vram;
std::map<VkCommandBuffer, Work> recorded;
// The latest fence with kernels that nobody has waited for.
std::map<VkSemaphore, uint64_t> unawaited;

template <class T> T* find(const void* chain, VkStructureType type) {
    auto link = (const VkBaseOutStructure*)chain;
    while (link && link->sType != type) link = link->pNext;
    return (T*)link;
}

template <class T> VkResult list(const std::vector<T>& items, uint32_t* count, T* out) {
    *count = items.size();
    if (out) std::ranges::copy(items, out);
    return VK_SUCCESS;
}

// All instances are one.
VkResult CreateInstance(const VkInstanceCreateInfo* info, const VkAllocationCallbacks*, VkInstance* out) {
    const VkResult result = instance ? VK_SUCCESS : REAL(CreateInstance)(info, nullptr, &instance);
    if (result != VK_SUCCESS) return result;
    *out = instance;
    uint32_t count = 1;
    return REAL(EnumeratePhysicalDevices)(instance, &count, &lavapipe);
}

void DestroyInstance(VkInstance, const VkAllocationCallbacks*) {}

VkResult EnumeratePhysicalDevices(VkInstance, uint32_t* count, VkPhysicalDevice* out) {
    std::vector<VkPhysicalDevice> handles;
    for (Card& card : cards) handles.push_back((VkPhysicalDevice)&card);
    return list(handles, count, out);
}

VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice, const char*, uint32_t* count,
                                            VkExtensionProperties* out) {
    uint32_t total = 1000;
    std::vector<VkExtensionProperties> all(total);
    REAL(EnumerateDeviceExtensionProperties)(lavapipe, nullptr, &total, all.data());
    all.resize(total);
    std::erase_if(all, [](auto& extension) { return lacks(extension.extensionName); });
    return list(all, count, out);
}

void GetPhysicalDeviceProperties(VkPhysicalDevice handle, VkPhysicalDeviceProperties* out) {
    REAL(GetPhysicalDeviceProperties)(lavapipe, out);
    snprintf(out->deviceName, sizeof out->deviceName, "Disguised %s", card(handle).kind.c_str());
    out->vendorID = stoul(text("DISGUISE_VENDOR", "0"), nullptr, 0);
    if (card(handle).is_discrete()) out->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    if (card(handle).kind == "integrated") out->deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
}

void GetPhysicalDeviceProperties2(VkPhysicalDevice, VkPhysicalDeviceProperties2* out) {
    REAL(GetPhysicalDeviceProperties2)(lavapipe, out);
    auto v11 = find<VkPhysicalDeviceVulkan11Properties>(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
    if (v11) v11->maxMemoryAllocationSize = mebibytes("DISGUISE_ALLOCATION_MIB", "2047");
}

void GetPhysicalDeviceFeatures(VkPhysicalDevice, VkPhysicalDeviceFeatures* out) {
    REAL(GetPhysicalDeviceFeatures)(lavapipe, out);
    out->shaderInt64 = !lacks("shaderInt64");
}

void GetPhysicalDeviceFeatures2(VkPhysicalDevice, VkPhysicalDeviceFeatures2* out) {
    REAL(GetPhysicalDeviceFeatures2)(lavapipe, out);
}

VkResult GetPhysicalDeviceCooperativeMatrixPropertiesKHR(VkPhysicalDevice, uint32_t* count,
                                                         VkCooperativeMatrixPropertiesKHR* out) {
    return REAL(GetPhysicalDeviceCooperativeMatrixPropertiesKHR)(lavapipe, count, out);
}

void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice handle, uint32_t* count, VkQueueFamilyProperties* out) {
    std::vector<VkQueueFamilyProperties> families(*count = 1);
    REAL(GetPhysicalDeviceQueueFamilyProperties)(lavapipe, count, families.data());
    if (card(handle).is_discrete()) families.push_back({VK_QUEUE_TRANSFER_BIT, 1, 64, {1, 1, 1}});
    list(families, count, out);
}

// Type and heap 0 are VRAM, and 1 are the host's.
void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice handle, VkPhysicalDeviceMemoryProperties* out) {
    REAL(GetPhysicalDeviceMemoryProperties)(lavapipe, out);
    out->memoryTypeCount = out->memoryHeapCount = 2;
    out->memoryHeaps[1] = {out->memoryHeaps[0].size, 0};
    out->memoryHeaps[0].size = mebibytes("DISGUISE_VRAM_MIB", "2048");
    out->memoryTypes[1] = {out->memoryTypes[0].propertyFlags & ~VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                           card(handle).is_discrete()};
    out->memoryTypes[0] = {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0};
}

void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice handle, VkPhysicalDeviceMemoryProperties2* out) {
    GetPhysicalDeviceMemoryProperties(handle, &out->memoryProperties);
    const auto budget = (VkPhysicalDeviceMemoryBudgetPropertiesEXT*)out->pNext;
    for (int heap : {0, 1}) budget->heapBudget[heap] = out->memoryProperties.memoryHeaps[heap].size;
    std::lock_guard lock(mutex);
    budget->heapUsage[0] = card(handle).used_bytes;
}

// Both families of queues are lavapipe's one queue.
VkResult CreateDevice(VkPhysicalDevice handle, const VkDeviceCreateInfo* info, const VkAllocationCallbacks*,
                      VkDevice* out) {
    VkDeviceCreateInfo changed = *info;
    changed.queueCreateInfoCount = 1;
    const VkResult result = REAL(CreateDevice)(lavapipe, &changed, nullptr, out);
    std::lock_guard lock(mutex);
    open_cards[*out] = &card(handle);
    return result;
}

void GetDeviceQueue(VkDevice device, uint32_t, uint32_t, VkQueue* out) { REAL(GetDeviceQueue)(device, 0, 0, out); }

VkResult CreateCommandPool(VkDevice device, const VkCommandPoolCreateInfo* info, const VkAllocationCallbacks*,
                           VkCommandPool* out) {
    VkCommandPoolCreateInfo changed = *info;
    changed.queueFamilyIndex = 0;
    return REAL(CreateCommandPool)(device, &changed, nullptr, out);
}

VkResult CreateBuffer(VkDevice device, const VkBufferCreateInfo* info, const VkAllocationCallbacks*, VkBuffer* out) {
    VkBufferCreateInfo changed = *info;
    changed.sharingMode = VK_SHARING_MODE_EXCLUSIVE;
    return REAL(CreateBuffer)(device, &changed, nullptr, out);
}

void DestroyBuffer(VkDevice device, VkBuffer buffer, const VkAllocationCallbacks*) {
    if (!getenv("DISGUISE_LEAK")) REAL(DestroyBuffer)(device, buffer, nullptr);
}

void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* out) {
    REAL(GetBufferMemoryRequirements)(device, buffer, out);
    out->memoryTypeBits = 0b11;
}

VkResult GetMemoryHostPointerPropertiesEXT(VkDevice device, VkExternalMemoryHandleTypeFlagBits type, const void* host,
                                           VkMemoryHostPointerPropertiesEXT* out) {
    const VkResult result = REAL(GetMemoryHostPointerPropertiesEXT)(device, type, host, out);
    out->memoryTypeBits = 0b10;
    return result;
}

VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks*,
                        VkDeviceMemory* out) {
    if (info->allocationSize > mebibytes("DISGUISE_ALLOCATION_MIB", "2047")) abort();
    VkMemoryAllocateInfo changed = *info;
    changed.memoryTypeIndex = 0;
    const VkResult result = REAL(AllocateMemory)(device, &changed, nullptr, out);
    if (find<void>(info, VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT))
        trace("register", info->allocationSize);
    if (result != VK_SUCCESS || info->memoryTypeIndex != 0) return result;
    std::lock_guard lock(mutex);
    vram[*out] = info->allocationSize;
    open_cards[device]->used_bytes += info->allocationSize;
    if (open_cards[device]->used_bytes > mebibytes("DISGUISE_VRAM_MIB", "2048")) is_lost = true;
    return result;
}

void FreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks*) {
    std::lock_guard lock(mutex);
    if (const auto entry = vram.extract(memory)) open_cards[device]->used_bytes -= entry.mapped();
    REAL(FreeMemory)(device, memory, nullptr);
}

VkResult MapMemory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset, VkDeviceSize size, uint32_t,
                   void** out) {
    std::lock_guard lock(mutex);
    return vram.contains(memory) ? VK_ERROR_MEMORY_MAP_FAILED : REAL(MapMemory)(device, memory, offset, size, 0, out);
}

VkResult BindBufferMemory(VkDevice device, VkBuffer buffer, VkDeviceMemory memory, VkDeviceSize offset) {
    std::lock_guard lock(mutex);
    is_in_vram[buffer] = vram.contains(memory);
    return REAL(BindBufferMemory)(device, buffer, memory, offset);
}

VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo* info) {
    std::lock_guard lock(mutex);
    recorded[commands] = {};
    return REAL(BeginCommandBuffer)(commands, info);
}

void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    std::lock_guard lock(mutex);
    recorded[commands].dispatches++;
    REAL(CmdDispatch)(commands, x, y, z);
}

void CmdCopyBuffer(VkCommandBuffer commands, VkBuffer from, VkBuffer to, uint32_t count, const VkBufferCopy* copies) {
    std::lock_guard lock(mutex);
    for (uint32_t i = 0; i < count && !is_in_vram[from]; i++) recorded[commands].uploaded_bytes += copies[i].size;
    REAL(CmdCopyBuffer)(commands, from, to, count, copies);
}

VkResult QueueSubmit2(VkQueue queue, uint32_t count, const VkSubmitInfo2* info, VkFence fence) {
    if (access(text("DISGUISE_LOST_FILE").c_str(), F_OK) == 0) is_lost = true;
    if (is_lost) return VK_ERROR_DEVICE_LOST;
    std::lock_guard lock(mutex);
    for (uint32_t i = 0; i < info->commandBufferInfoCount; i++) {
        const Work work = recorded[info->pCommandBufferInfos[i].commandBuffer];
        trace("dispatches", work.dispatches);
        trace("upload", work.uploaded_bytes);
        if (work.dispatches) unawaited[info->pSignalSemaphoreInfos->semaphore] = info->pSignalSemaphoreInfos->value;
    }
    return REAL(QueueSubmit2)(queue, count, info, fence);
}

VkResult QueueWaitIdle(VkQueue queue) {
    std::lock_guard lock(mutex);
    return REAL(QueueWaitIdle)(queue);
}

// The host spins on this, and lavapipe needs the core.
VkResult GetSemaphoreCounterValue(VkDevice device, VkSemaphore semaphore, uint64_t* out) {
    static thread_local uint64_t previous;
    const VkResult result = REAL(GetSemaphoreCounterValue)(device, semaphore, out);
    if (std::exchange(previous, *out) == *out) usleep(100);
    return result;
}

VkResult WaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
    if (is_lost) return VK_ERROR_DEVICE_LOST;
    const VkResult result = REAL(WaitSemaphores)(device, info, timeout);
    std::lock_guard lock(mutex);
    const auto found = unawaited.find(*info->pSemaphores);
    if (found == unawaited.end()) return result;
    trace("wait", 1);
    if (found->second <= *info->pValues) unawaited.erase(found);
    return result;
}

PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char* name);

PFN_vkVoidFunction replacement(const std::string& wanted) {
#define REPLACE(name) \
    if (wanted == "vk" #name) return (PFN_vkVoidFunction) static_cast<PFN_vk##name>(name)
    REPLACE(CreateInstance);
    REPLACE(DestroyInstance);
    REPLACE(EnumeratePhysicalDevices);
    REPLACE(EnumerateDeviceExtensionProperties);
    REPLACE(GetPhysicalDeviceProperties);
    REPLACE(GetPhysicalDeviceProperties2);
    REPLACE(GetPhysicalDeviceFeatures);
    REPLACE(GetPhysicalDeviceFeatures2);
    REPLACE(GetPhysicalDeviceCooperativeMatrixPropertiesKHR);
    REPLACE(GetPhysicalDeviceQueueFamilyProperties);
    REPLACE(GetPhysicalDeviceMemoryProperties);
    REPLACE(GetPhysicalDeviceMemoryProperties2);
    REPLACE(CreateDevice);
    REPLACE(GetDeviceProcAddr);
    REPLACE(GetDeviceQueue);
    REPLACE(CreateCommandPool);
    REPLACE(CreateBuffer);
    REPLACE(DestroyBuffer);
    REPLACE(GetBufferMemoryRequirements);
    REPLACE(GetMemoryHostPointerPropertiesEXT);
    REPLACE(AllocateMemory);
    REPLACE(FreeMemory);
    REPLACE(MapMemory);
    REPLACE(BindBufferMemory);
    REPLACE(BeginCommandBuffer);
    REPLACE(CmdDispatch);
    REPLACE(CmdCopyBuffer);
    REPLACE(QueueSubmit2);
    REPLACE(QueueWaitIdle);
    REPLACE(GetSemaphoreCounterValue);
    REPLACE(WaitSemaphores);
    return nullptr;
}

PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char* name) {
    return replacement(name) ?: REAL(GetDeviceProcAddr)(device, name);
}

}  // namespace

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance handle, const char* name) {
    return replacement(name) ?: look_up(handle, name);
}
