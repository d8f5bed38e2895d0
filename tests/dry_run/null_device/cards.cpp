// What the cards say of themselves, through the runtime (cuda...) and through the driver (cu...).
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "device.h"

namespace {

struct Card {
    // As the planner names it, and as CUDA does.
    const char *id, *name;
    int memory_mib, major, minor, multiprocessors;
    // For each multiprocessor. A block can have all but 1 KiB of the shared memory.
    int threads, blocks, shared_kib;
    int l2_mib;
};

constexpr Card CARDS[] = {
    {"h100-80gb", "NVIDIA H100 80GB HBM3", 81079, 9, 0, 132, 2048, 32, 228, 50},
    {"h100-96gb", "NVIDIA H100", 97280, 9, 0, 132, 2048, 32, 228, 60},
    {"h200-141gb", "NVIDIA H200", 143156, 9, 0, 132, 2048, 32, 228, 60},
    {"b200-180gb", "NVIDIA B200", 182632, 10, 0, 148, 2048, 32, 228, 126},
    {"gb200-186gb", "NVIDIA GB200", 188416, 10, 0, 152, 2048, 32, 228, 126},
    {"a100-80gb", "NVIDIA A100-SXM4-80GB", 81154, 8, 0, 108, 2048, 32, 164, 40},
    {"a100-40gb", "NVIDIA A100-SXM4-40GB", 40442, 8, 0, 108, 2048, 32, 164, 40},
    {"rtx4090-24gb", "NVIDIA GeForce RTX 4090", 24210, 8, 9, 128, 1536, 24, 100, 72},
    {"l40s-48gb", "NVIDIA L40S", 45589, 8, 9, 142, 1536, 24, 100, 96},
};
// The most that PyTorch can address.
constexpr int MOST_GPUS = 120;

thread_local int current = 0;
std::atomic<bool> has_context[MOST_GPUS];

// Both variables are read at each call, so that a forked test can set them.
const Card& chosen_card() {
    const char* id = getenv("NULL_DEVICE_CARD");
    if (!id) return CARDS[0];
    for (const Card& card : CARDS) {
        if (!strcmp(card.id, id)) return card;
    }
    fprintf(stderr, "the null device does not know the card %s; add it to cards.cpp\n", id);
    abort();
}

int gpu_count() {
    const char* count = getenv("NULL_DEVICE_GPUS");
    return count ? std::min(atoi(count), MOST_GPUS) : 8;
}

// The runtime numbers its attributes as the driver does. The clocks and the bus are an H100's on every card.
int attribute(int name) {
    const Card& card = chosen_card();
    switch (name) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card.major;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card.minor;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card.multiprocessors;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return card.threads;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return card.blocks;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return (card.shared_kib - 1) << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card.shared_kib << 10;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return card.l2_mib << 20;
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1'980'000;
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2'619'000;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
        default: return 0;
    }
}

const char ERROR_TEXT[] = "the null device refused a call";

}  // namespace

int current_device() { return current; }
size_t card_memory_bytes() { return static_cast<size_t>(chosen_card().memory_mib) << 20; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
    *card = {};
    strcpy(card->name, chosen_card().name);
    card->pciBusID = device;
    card->unifiedAddressing = 1;
    card->totalGlobalMem = card_memory_bytes();
    card->major = attribute(cudaDevAttrComputeCapabilityMajor);
    card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
    card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    card->warpSize = attribute(cudaDevAttrWarpSize);
    card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    card->maxThreadsDim[0] = 1024;
    card->maxThreadsDim[1] = 1024;
    card->maxThreadsDim[2] = 64;
    card->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
    card->maxGridSize[1] = 65535;
    card->maxGridSize[2] = 65535;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
    *value = attribute(name);
    return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
    *value = attribute(name);
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
    snprintf(text, length, "0000:%02x:00.0", device);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
    *count = gpu_count();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= gpu_count()) return cudaErrorInvalidDevice;
    current = device;
    // A context takes half a gigabyte, so a rank must not make one on its neighbour's card.
    if (!has_context[device].exchange(true)) trace("context %d", device);
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
    *device = current;
    return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
    *device = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    static CUcontext only = new_handle<CUcontext>();
    *context = only;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    *flags = 0;
    *active = has_context[device];
    return CUDA_SUCCESS;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDA_RELEASE;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_RELEASE;
    return CUDA_SUCCESS;
}

const char* cudaGetErrorName(cudaError_t) { return ERROR_TEXT; }
const char* cudaGetErrorString(cudaError_t) { return ERROR_TEXT; }

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = ERROR_TEXT;
    return CUDA_SUCCESS;
}

// The management library, through which torch counts the cards without starting CUDA. A fork is still safe after that.

extern "C" int nvmlInit() { return 0; }

extern "C" int nvmlDeviceGetCount_v2(int* count) { return cudaGetDeviceCount(count); }

// How libraries find the driver.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = dlsym(RTLD_DEFAULT, "null_device_succeed");
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// NVIDIA's own libraries, which stay loaded, come in by these two. Turned away, they conclude that there is no GPU.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

// The runtime and the management library are also opened by name, which would get round the preloading.
// The last line must compile to a jump, as it does with -O2: the loader searches the paths of whoever called it.
void* dlopen(const char* path, int mode) noexcept {
    static auto real = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
    bool is_replaced = path && (!strcmp(path, "libcudart.so.13") || !strcmp(path, "libnvidia-ml.so.1"));
    return real(is_replaced ? "libcuda.so.1" : path, mode);
}
