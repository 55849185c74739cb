// Finds the real functions, and gives ours to whoever looks one up by hand, which goes round LD_PRELOAD.
#include "shared.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

typedef void *Lookup(void *handle, const char *name);

static Lookup *real_dlsym(void) {
  static Lookup *_Atomic found;
  static const char *const versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
  for (size_t at = 0; !found && at < sizeof versions / sizeof *versions; at++)
    found = dlvsym(RTLD_NEXT, "dlsym", versions[at]);
  return found;
}

static bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

bool is_in(const void *address, const char *prefix) {
  Dl_info place;
  return dladdr(address, &place) && place.dli_fname && starts_with(basename(place.dli_fname), prefix);
}

// The handle stays open, so that the function stays loaded.
static void *defined_by(const char *path, const char *name) {
  void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? real_dlsym()(handle, name) : NULL;
}

typedef struct {
  const char *prefix, *paths[16];
  size_t count;
} Libraries;

static int collect(struct dl_phdr_info *object, size_t size, void *argument) {
  (void)size;
  Libraries *found = argument;
  if (starts_with(basename(object->dlpi_name), found->prefix)) found->paths[found->count++] = object->dlpi_name;
  return found->count == sizeof found->paths / sizeof *found->paths;
}

// Python loads libraries into scopes of their own, where RTLD_NEXT does not look. Of two versions of
// CUDA the later is right, since the earlier one's callers use another name for what has changed.
void *find_real(const char *prefix, const char *name) {
  Libraries found = {.prefix = prefix};
  dl_iterate_phdr(collect, &found);
  void *best = NULL;
  const char *best_version = "";
  for (size_t at = 0; at < found.count; at++) {
    const char *version = strstr(basename(found.paths[at]), ".so") ?: "";
    void *function = defined_by(found.paths[at], name);
    if (function && (!best || strverscmp(version, best_version) > 0)) best = function, best_version = version;
  }
  return best ?: real_dlsym()(RTLD_NEXT, name);
}

void *our_version(const char *name) {
  Dl_info self;
  bool may_be_ours = starts_with(name, "cu") || starts_with(name, "nvml") || starts_with(name, "nccl");
  return may_be_ours && dladdr(our_version, &self) ? defined_by(self.dli_fname, name) : NULL;
}

// NCCL, the runtime and the driver have to see the machine as it is.
__attribute__((noinline)) static void *replacement(void *handle, const char *name, void *caller) {
  void *ours = handle == RTLD_NEXT || handle == RTLD_DEFAULT ? NULL : our_version(name);
  return ours && !is_in(caller, "libnccl") && !is_in(caller, "libcuda") && real_dlsym()(handle, name) ? ours : NULL;
}

EXPORT void *dlsym(void *restrict handle, const char *restrict name) {
  void *ours = replacement(handle, name, __builtin_return_address(0));
  if (ours) return ours;
  // This must compile to a jump: the loader finds what RTLD_NEXT means by the address that it returns to.
  return real_dlsym()(handle, name);
}
