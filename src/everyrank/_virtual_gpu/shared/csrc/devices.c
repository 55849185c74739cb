// Which devices a process has, and what the driver and NCCL read in its environment.
#include "shared.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_DEVICES = 64, NO_SUCH_DEVICE = 9999 };

typedef struct {
  int total, visible, numbers[MOST_DEVICES];
} Devices;

__thread int current_device;

const char *variable(const char *name) {
  size_t length = strlen(name);
  for (char **entry = environ; entry && *entry; entry++)
    if (!strncmp(*entry, name, length) && (*entry)[length] == '=') return *entry + length + 1;
  return NULL;
}

int total_devices(void) {
  int total = atoi(variable("EVERYRANK_SHARED_GPUS") ?: "");
  return total > 0 && total <= MOST_DEVICES ? total : 0;
}

// As the driver does it: an invalid entry ends the list, and one that is repeated empties it.
static Devices read_devices(void) {
  Devices found = {.total = total_devices()};
  const char *mask = variable("CUDA_VISIBLE_DEVICES");
  if (!mask)
    for (; found.visible < found.total; found.visible++) found.numbers[found.visible] = found.visible;
  uint64_t seen = 0;
  while (mask) {
    char *end;
    long number = strtol(mask, &end, 10);
    if (end == mask || number < 0 || number >= found.total) break;
    if (seen >> number & 1) return (Devices){.total = found.total};
    seen |= 1ull << number;
    found.numbers[found.visible++] = number;
    mask = strchr(end, ',');
    if (mask) mask++;
  }
  return found;
}

static Devices kept;
static pthread_once_t first_use = PTHREAD_ONCE_INIT;

static void keep(void) { kept = read_devices(); }
static void forget(void) { first_use = (pthread_once_t)PTHREAD_ONCE_INIT; }
__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget); }

// CUDA reads its mask once, when it is first used.
static const Devices *devices(void) {
  pthread_once(&first_use, keep);
  return &kept;
}

bool is_shared(void) { return devices()->total > 0; }
int visible_devices(void) { return devices()->visible; }
int number_of(int device) { return device >= 0 && device < visible_devices() ? devices()->numbers[device] : 0; }

int on_card(int device) {
  if (!is_shared()) return device;
  return device >= 0 && device < visible_devices() ? 0 : NO_SUCH_DEVICE;
}

// Answering here changes nothing in the environment, which other threads may be reading.
EXPORT char *getenv(const char *name) {
  void *caller = __builtin_return_address(0);
  if (!strcmp(name, "CUDA_VISIBLE_DEVICES") && total_devices() && is_in(caller, "libcuda.so"))
    return (char *)(visible_devices() ? variable("EVERYRANK_SHARED_CARD") : "");
  if (!strncmp(name, "NCCL_", 5) && total_devices() && is_in(caller, "libnccl")) return (char *)nccl_variable(name);
  return (char *)variable(name);
}
