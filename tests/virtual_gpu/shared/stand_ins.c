// Stand-ins for NVIDIA's libraries on a machine with two cards. -D chooses the library.
// Each writes what it is asked to the file that STAND_IN_LOG names.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void note(const char *format, ...) {
  FILE *log = fopen(getenv("STAND_IN_LOG") ?: "/dev/null", "a");
  va_list arguments;
  va_start(arguments, format);
  vfprintf(log, format, arguments);
  fputc('\n', log);
  fclose(log);
}

#ifdef DRIVER
static int started, count;

int cuInit(unsigned flags) {
  if (!started++) {
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    note("cuInit %s", mask ?: "all");
    count = !mask ? 2 : !*mask || *mask == '-' ? 0 : strchr(mask, ',') ? 2 : 1;
  }
  return count ? 0 : 100;
}

static int use(const char *name, int device) {
  note("%s %d", name, device);
  return !started ? 3 : device >= 0 && device < count ? 0 : 101;
}

int cuGetErrorString(int status, const char **text) { return *text = "no CUDA-capable device is detected", 0; }
int cuDeviceGetCount(int *found) { return *found = count, started ? 0 : 3; }
int cuDeviceGet(int *handle, int device) { return *handle = device, use("cuDeviceGet", device); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return use("cuDevicePrimaryCtxRetain", device); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return use("cuDevicePrimaryCtxGetState", device); }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemCreate(void *handle, size_t size, const int *request, long flags) { return use("cuMemCreate", request[3]); }
int cuMemSetAccess(long address, size_t size, const int *access, size_t count) { return use("cuMemSetAccess", access[1]); }

int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = which == 20 ? atoi(getenv("STAND_IN_MODE") ?: "0") : which;
  return use("cuDeviceGetAttribute", device);
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  *free = *total = (size_t)atoi(getenv("STAND_IN_GIB") ?: "80") << 30;
  return 0;
}
#endif

#ifdef RUNTIME
int cuInit(unsigned), cuDeviceGetCount(int *);

static int use(const char *name, int device) {
  int count, status = cuInit(0) ?: cuDeviceGetCount(&count);
  note("%s %d", name, device);
  return status ?: device >= 0 && device < count ? 0 : 101;
}

static __thread int current;

int cudaGetDeviceCount(int *count) { return cuInit(0) ?: cuDeviceGetCount(count); }
int cudaGetDevice(int *device) { return *device = current, cuInit(0); }
int cudaSetDevice(int device) { return use("cudaSetDevice", device) ?: (current = device, 0); }
int cudaDeviceGetAttribute(int *value, int which, int device) { return *value = which, use("cudaDeviceGetAttribute", device); }
int cudaGetDeviceProperties(char *out, int device) { return memset(out, 'x', 272), use("cudaGetDeviceProperties", device); }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 1, use("from", device) ?: use("to", peer); }
int cudaMalloc(void **address, size_t size) { return !(*address = malloc(size)); }
int cudaFree(void *address) { return 0; }
int cudaPointerGetAttributes(int *out, void *address) { return out[0] = 2, out[1] = current, 0; }

int cudaMemcpyPeerAsync(void *to, int a, void *from, int b, size_t size, void *stream) {
  note("cudaMemcpyPeerAsync %p %p %zu %p", to, from, size, stream);
  return use("to", a) ?: use("from", b);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *found) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  return 0;
}
#endif

#ifdef NVML
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { return *handle = 100 + index, index < 2 ? 0 : 2; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) { return *handle = 200, 0; }
#endif

#ifdef NCCL
// Here an id is the path of a file, in which the ranks meet.
typedef struct {
  char path[128];
} Id;

static char host[256];

static void *read_host(void *nothing) {
  if (!*host) strcpy(host, getenv("NCCL_HOSTID") ?: "this-machine");
  return NULL;
}

int ncclGetUniqueId(Id *id) { return 0; }
int ncclCommAbort(void *communicator) { return note("ncclCommAbort"), 0; }
int ncclCommInitAll(void **made, int count, const int *devices) { return note("ncclCommInitAll %d", *devices), 0; }
const char *ncclGetLastError(void *communicator) { return "NCCL's own words"; }

int ncclCommInitRankConfig(void **made, int size, Id id, int rank, void *config) {
  pthread_t thread;
  pthread_create(&thread, NULL, read_host, NULL);
  pthread_join(thread, NULL);
  unsigned cards;
  int (*count_cards)(unsigned *) = dlsym(dlopen("libnvidia-ml.so.1", RTLD_LAZY), "nvmlDeviceGetCount_v2");
  count_cards(&cards);
  note("ncclCommInit %d of %d on %s sees %u cards, config %p, by %s", rank, size, host, cards, config,
       getenv("NCCL_SOCKET_IFNAME"));
  FILE *meeting = fopen(id.path, "a+");
  fprintf(meeting, "%s\n", host);
  for (int arrived = 0, here; ; usleep(1000)) {
    char line[256];
    rewind(meeting);
    for (arrived = here = 0; fscanf(meeting, "%255s", line) == 1; arrived++) here += !strcmp(line, host);
    if (arrived == size) return fclose(meeting), *made = host, here > 1 ? 5 : 0;
  }
}
#endif

#ifdef CALLER
// As torch's libraries do, this one links to the runtime.
int cudaGetDeviceCount(int *);

int linked_count(void) {
  int count = -1;
  return cudaGetDeviceCount(&count), count;
}

// Only this library's own scope has the symbol.
int sees_own_scope(void) { return dlsym(RTLD_DEFAULT, "sees_own_scope") && dlsym(RTLD_NEXT, "cuInit"); }
#endif
