// CUDA's runtime, its driver and NVML: every device is the card. Libraries with a runtime of their own,
// such as NCCL and cuBLAS, see the card alone, as device 0.
#include "shared.h"

#include <stdlib.h>
#include <string.h>

// Defines a function whose parameters, at most six, are integers and pointers, and so each fill a register.
// `devices` has a bit for each that is a device.
#define ARGUMENT(at, value) (devices >> at & 1 ? on_card((int)value) : value)
#define FORWARD(library, function, mask) FORWARD_IN(library, function, mask)
#define FORWARD_IN(prefix, absent, function, mask)                                                  \
  EXPORT int function(intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f) {     \
    const int devices = mask;                                                                       \
    return REAL_IN(prefix, absent, function, ARGUMENT(0, a), ARGUMENT(1, b), ARGUMENT(2, c),        \
                   ARGUMENT(3, d), e, f);                                                           \
  }
#define AT(place) (1 << place)

FORWARD(RUNTIME, cudaDeviceGetAttribute, AT(2))
FORWARD(RUNTIME, cudaDeviceGetDefaultMemPool, AT(1))
FORWARD(RUNTIME, cudaDeviceGetGraphMemAttribute, AT(0))
FORWARD(RUNTIME, cudaDeviceGetMemPool, AT(1))
FORWARD(RUNTIME, cudaDeviceGetPCIBusId, AT(2))
FORWARD(RUNTIME, cudaDeviceGraphMemTrim, AT(0))
FORWARD(RUNTIME, cudaDeviceSetGraphMemAttribute, AT(0))
FORWARD(RUNTIME, cudaDeviceSetMemPool, AT(0))
FORWARD(RUNTIME, cudaInitDevice, AT(0))
FORWARD(RUNTIME, cudaKernelSetAttributeForDevice, AT(3))
FORWARD(RUNTIME, cudaMemcpyPeer, AT(1) | AT(3))
FORWARD(RUNTIME, cudaMemcpyPeerAsync, AT(1) | AT(3))
FORWARD(DRIVER, cuDeviceGet, AT(1))
FORWARD(DRIVER, cuDeviceGetAttribute, AT(2))
FORWARD(DRIVER, cuDevicePrimaryCtxGetState, AT(0))
FORWARD(DRIVER, cuDevicePrimaryCtxRetain, AT(1))

EXPORT int cudaGetDeviceCount(int *count) {
  int status = REAL(RUNTIME, cudaGetDeviceCount, count);
  if (!status && is_shared()) *count = visible_devices();
  return status;
}

EXPORT int cudaGetDevice(int *device) {
  int status = REAL(RUNTIME, cudaGetDevice, device);
  if (!status && is_shared()) *device = current_device;
  return status;
}

EXPORT int cudaSetDevice(int device) {
  int status = REAL(RUNTIME, cudaSetDevice, on_card(device));
  if (!status) current_device = device;
  return status;
}

EXPORT int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  if (on_card(device) || on_card(peer) || !is_shared())
    return REAL(RUNTIME, cudaDeviceCanAccessPeer, can, on_card(device), on_card(peer));
  *can = 0;
  return 0;
}

// The start of cudaDeviceProp.
typedef struct {
  char name[256];
  unsigned char uuid[16];
} Properties;

// Programs tell devices apart by their UUIDs.
static int told_apart(int status, Properties *properties, int device) {
  if (!status) properties->uuid[15] ^= number_of(device);
  return status;
}

EXPORT int cudaGetDeviceProperties(Properties *properties, int device) {
  return told_apart(REAL(RUNTIME, cudaGetDeviceProperties, properties, on_card(device)), properties, device);
}

// Its name in CUDA 12.
EXPORT int cudaGetDeviceProperties_v2(Properties *properties, int device) {
  return told_apart(REAL(RUNTIME, cudaGetDeviceProperties_v2, properties, on_card(device)), properties, device);
}

// torch gets most of the driver's functions in this way.
static int with_our_version(int status, const char *name, void **function) {
  if (!status && *function) *function = our_version(name) ?: *function;
  return status;
}

EXPORT int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *found) {
  return with_our_version(REAL(RUNTIME, cudaGetDriverEntryPoint, name, function, flags, found), name, function);
}

EXPORT int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                            unsigned long long flags, int *found) {
  int status = REAL(RUNTIME, cudaGetDriverEntryPointByVersion, name, function, version, flags, found);
  return with_our_version(status, name, function);
}

// NVML knows no mask, so its indices are the devices' numbers.
EXPORT int nvmlDeviceGetCount_v2(unsigned *count) {
  int status = REAL(NVML, nvmlDeviceGetCount_v2, count);
  if (!status && total_devices()) *count = total_devices();
  return status;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
  enum { INVALID_ARGUMENT = 2 };
  const char *card = variable("EVERYRANK_SHARED_CARD");
  if (total_devices() && card) {
    if (index >= (unsigned)total_devices()) return INVALID_ARGUMENT;
    if (card[strspn(card, "0123456789")]) {
      int (*by_uuid)(const char *, void **) = find_real("libnvidia-ml.so", "nvmlDeviceGetHandleByUUID");
      return by_uuid ? by_uuid(card, handle) : INVALID_ARGUMENT;
    }
    index = atoi(card);
  }
  return REAL(NVML, nvmlDeviceGetHandleByIndex_v2, index, handle);
}
