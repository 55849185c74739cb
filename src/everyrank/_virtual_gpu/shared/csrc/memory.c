// Which device a pointer belongs to, and the driver's calls behind torch's expandable segments.
#include "shared.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct Allocation {
  uintptr_t start;
  size_t size;
  int device;
  struct Allocation *next;
} Allocation;

// A list will do, since torch's allocator asks for few and large blocks.
static Allocation *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// The link to the allocation that holds `address`, or the list's end. Call it with the lock.
static Allocation **link_to(const void *address) {
  Allocation **link = &allocations;
  while (*link && (uintptr_t)address - (*link)->start >= (*link)->size) link = &(*link)->next;
  return link;
}

EXPORT int cudaMalloc(void **address, size_t size) {
  int status = REAL(RUNTIME, cudaMalloc, address, size);
  Allocation *made = !status && size && is_shared() ? malloc(sizeof *made) : NULL;
  if (made) {
    pthread_mutex_lock(&lock);
    *made = (Allocation){(uintptr_t)*address, size, current_device, allocations};
    allocations = made;
    pthread_mutex_unlock(&lock);
  }
  return status;
}

EXPORT int cudaFree(void *address) {
  pthread_mutex_lock(&lock);
  Allocation **link = link_to(address), *freed = *link;
  if (freed) *link = freed->next;
  pthread_mutex_unlock(&lock);
  free(freed);
  return REAL(RUNTIME, cudaFree, address);
}

// The start of cudaPointerAttributes.
typedef struct {
  int type, device;
} Attributes;

// Memory that came from elsewhere is taken to be the current device's.
EXPORT int cudaPointerGetAttributes(Attributes *attributes, const void *address) {
  enum { UNREGISTERED };
  int status = REAL(RUNTIME, cudaPointerGetAttributes, attributes, address);
  if (!status && attributes->type != UNREGISTERED && is_shared()) {
    pthread_mutex_lock(&lock);
    Allocation *found = *link_to(address);
    attributes->device = found ? found->device : current_device;
    pthread_mutex_unlock(&lock);
  }
  return status;
}

// CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
typedef struct {
  int type, id;
} Location;
typedef struct {
  int type, handle_types;
  Location location;
  uint64_t rest[2];
} Request;
typedef struct {
  Location location;
  int flags;
} Access;

static Location moved(Location location) {
  enum { DEVICE = 1 };
  return location.type == DEVICE ? (Location){DEVICE, on_card(location.id)} : location;
}

static const Request *for_card(const Request *request, Request *copy) {
  if (!request) return NULL;
  *copy = *request;
  copy->location = moved(request->location);
  return copy;
}

EXPORT int cuMemCreate(unsigned long long *handle, size_t size, const Request *request, unsigned long long flags) {
  Request copy;
  return REAL(DRIVER, cuMemCreate, handle, size, for_card(request, &copy), flags);
}

EXPORT int cuMemGetAllocationGranularity(size_t *granularity, const Request *request, int option) {
  Request copy;
  return REAL(DRIVER, cuMemGetAllocationGranularity, granularity, for_card(request, &copy), option);
}

EXPORT int cuMemSetAccess(unsigned long long address, size_t size, const Access *accesses, size_t count) {
  if (!accesses || !count) return REAL(DRIVER, cuMemSetAccess, address, size, accesses, count);
  int status = 0;
  for (size_t at = 0; at < count && !status; at++) {
    Access access = {moved(accesses[at].location), accesses[at].flags};
    status = REAL(DRIVER, cuMemSetAccess, address, size, &access, 1);
  }
  return status;
}
