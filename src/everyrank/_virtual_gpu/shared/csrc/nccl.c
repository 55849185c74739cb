// NCCL refuses two ranks on one card of one host, so each device is a host, and they talk over sockets.
#include "shared.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { INVALID_USAGE = 5, IN_PROGRESS = 7 };

typedef struct {
  char bytes[128];
} UniqueId;

typedef struct {
  char text[384];
} Name;

static Name name_of(int device) {
  char machine[256] = "";
  Name name;
  gethostname(machine, sizeof machine - 1);
  const char *node = variable("GROUP_RANK") ?: "0";
  snprintf(name.text, sizeof name.text, "%s-node%.16s-gpu%d", machine, node, number_of(device));
  return name;
}

// NCCL asks for the host's name once, and perhaps on a thread of its own, which has no current device.
static atomic_int callers_device = -1;
static Name host;

static void name_host(void) { host = name_of(callers_device < 0 ? current_device : callers_device); }

// NCCL would look for a network between the hosts. Whatever a script exports, it gets loopback.
static const char *const ON_LOOPBACK[][2] = {
    {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_NET", "Socket"},
    {"NCCL_NET_PLUGIN", "none"},  {"NCCL_RAS_ENABLE", "0"},
};

const char *nccl_variable(const char *name) {
  if (!strcmp(name, "NCCL_HOSTID")) {
    static pthread_once_t named = PTHREAD_ONCE_INIT;
    pthread_once(&named, name_host);
    return host.text;
  }
  if (!variable("EVERYRANK_SHARED_ON_CLUSTER"))
    for (size_t at = 0; at < sizeof ON_LOOPBACK / sizeof *ON_LOOPBACK; at++)
      if (!strcmp(name, ON_LOOPBACK[at][0])) return ON_LOOPBACK[at][1];
  return variable(name);
}

EXPORT int ncclGetUniqueId(UniqueId *id) {
  callers_device = current_device;
  return REAL(NCCL, ncclGetUniqueId, id);
}

static __thread char refusal[256];

EXPORT const char *ncclGetLastError(void *communicator) {
  static __thread char told[sizeof refusal];
  if (!*refusal) return REAL_IN("libnccl", "", ncclGetLastError, communicator);
  snprintf(told, sizeof told, "%s", refusal);
  *refusal = 0;
  return told;
}

// A host keeps its first name, so NCCL cannot see that ranks of a later communicator are on one device.
// Each rank therefore binds a socket that is named for the communicator, its device and itself. NCCL
// returns once all have called it, or earlier if it does not block, and each then looks for the others'.
static uint64_t hashed(uint64_t hash, const char *bytes, size_t size) {
  for (size_t at = 0; at < size; at++) hash = (hash ^ (unsigned char)bytes[at]) * 0x100000001b3;  // FNV-1a
  return hash;
}

// Binds or connects to the name, which is in the abstract namespace and so leaves no file. -1 on failure.
static int reach(__typeof__(bind) *act, const UniqueId *id, int rank) {
  Name device = name_of(current_device);
  unsigned long long hash = hashed(0xcbf29ce484222325, id->bytes, sizeof id->bytes);
  hash = hashed(hash, device.text, strlen(device.text));
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "everyrank-%016llx-%d", hash, rank);
  int made = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (made < 0 || !act(made, (struct sockaddr *)&address, sizeof address)) return made;
  close(made);
  return -1;
}

// NCCL_COMM_ID gives every communicator the same id.
static bool can_check(const UniqueId *id) { return id && is_shared() && !variable("NCCL_COMM_ID"); }

static void claim_device(const UniqueId *id, int rank) {
  // The last few stay open, since a slower peer may not have looked yet. Each holds its descriptor plus 1.
  static atomic_int claims[8];
  static atomic_uint count;
  callers_device = current_device;
  if (!can_check(id)) return;
  int oldest = atomic_exchange(&claims[count++ % 8], reach(bind, id, rank) + 1);
  if (oldest) close(oldest - 1);
}

static int checked(int status, void **communicator, int size, const UniqueId *id) {
  if ((status && status != IN_PROGRESS) || !can_check(id)) return status;
  int here[2], found = 0;
  for (int rank = 0; rank < size && found < 2; rank++) {
    int theirs = reach(connect, id, rank);
    if (theirs >= 0) here[found++] = rank, close(theirs);
  }
  if (found < 2) return status;
  int (*abort_communicator)(void *) = find_real("libnccl", "ncclCommAbort");
  if (*communicator && abort_communicator) abort_communicator(*communicator);
  *communicator = NULL;
  // In NCCL's words, which programs look for.
  snprintf(refusal, sizeof refusal, "Duplicate GPU detected : rank %d and rank %d both on CUDA device %d",
           here[0], here[1], number_of(current_device));
  return INVALID_USAGE;
}

EXPORT int ncclCommInitRank(void **made, int size, UniqueId id, int rank) {
  claim_device(&id, rank);
  return checked(REAL(NCCL, ncclCommInitRank, made, size, id, rank), made, size, &id);
}

EXPORT int ncclCommInitRankConfig(void **made, int size, UniqueId id, int rank, void *config) {
  claim_device(&id, rank);
  return checked(REAL(NCCL, ncclCommInitRankConfig, made, size, id, rank, config), made, size, &id);
}

EXPORT int ncclCommInitRankScalable(void **made, int size, int rank, int count, UniqueId *ids, void *config) {
  claim_device(ids, rank);
  return checked(REAL(NCCL, ncclCommInitRankScalable, made, size, rank, count, ids, config), made, size, ids);
}

EXPORT int ncclCommInitAll(void **made, int count, const int *devices) {
  if (!is_shared()) return REAL(NCCL, ncclCommInitAll, made, count, devices);
  if (count > 1) {
    snprintf(refusal, sizeof refusal,
             "everyrank: on shared GPUs one process cannot be several ranks of NCCL, as DataParallel would. "
             "Give each device a process, or use virtual GPUs.");
    return INVALID_USAGE;
  }
  callers_device = devices ? *devices : 0;
  return REAL(NCCL, ncclCommInitAll, made, count, &(int){on_card(callers_device)});
}
