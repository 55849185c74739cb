// A preloaded library that shows one card as several devices. It needs none of CUDA's headers.
// Every process under a run gets it, and without EVERYRANK_SHARED_GPUS it passes each call on as it is.
#pragma once
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// How the names of the real libraries begin, and what their functions return if the library is not loaded.
#define RUNTIME "libcudart", 35    // cudaErrorInsufficientDriver
#define DRIVER "libcuda.so", 3     // CUDA_ERROR_NOT_INITIALIZED
#define NVML "libnvidia-ml.so", 1  // NVML_ERROR_UNINITIALIZED
#define NCCL "libnccl", 3          // ncclInternalError

// Calls the function that the one named `function` hides, with the same arguments or others.
#define REAL(library, function, ...) REAL_IN(library, function, __VA_ARGS__)
#define REAL_IN(prefix, absent, function, ...)                              \
  ({                                                                        \
    static void *_Atomic cached;                                            \
    if (!cached) cached = find_real(prefix, #function);                     \
    cached ? ((__typeof__(&function))cached)(__VA_ARGS__) : (absent);       \
  })

// devices.c
extern __thread int current_device;
const char *variable(const char *name);
int total_devices(void);  // 0 where there are no shared GPUs.
bool is_shared(void);     // This and the next three fix the devices for good.
int visible_devices(void);
int number_of(int device);  // Its entry in CUDA_VISIBLE_DEVICES.
int on_card(int device);    // The card's own index, or an invalid one for an invalid device.

// lookup.c
void *find_real(const char *prefix, const char *name);
void *our_version(const char *name);
bool is_in(const void *address, const char *prefix);

// nccl.c
const char *nccl_variable(const char *name);
