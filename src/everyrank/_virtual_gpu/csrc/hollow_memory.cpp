// The memory of a hollow run: blocks that cost nothing until they are touched, and word of each for Python.
#include <Python.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "device.h"
#include "hollow.h"
#include "order_site.h"

namespace everyrank::hollow {
namespace {

// The header has the block's size, and keeps torch's alignment.
constexpr size_t kLargestMalloc = 64 << 10, kHeader = 64;

struct HostMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes ? hollow::allocate(bytes) : nullptr;
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

PyObject* on_taken = nullptr;
std::mutex& mutex = *new std::mutex;
auto& freed = *new std::vector<void*>;

}  // namespace

void* allocate(size_t bytes) {
  // Without MAP_NORESERVE, Linux refuses more than it has, and so does a later fork.
  void* start = bytes > kLargestMalloc ? mmap(nullptr, kHeader + bytes, PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                                       : std::memset(c10::alloc_cpu(kHeader + bytes), 0, kHeader + bytes);
  TORCH_CHECK(start != MAP_FAILED, "The host cannot give a virtual GPU ", bytes, " bytes: ", std::strerror(errno));
  *static_cast<size_t*>(start) = bytes;
  return static_cast<char*>(start) + kHeader;
}

void release(void* data) {
  if (!data) return;
  void* start = static_cast<char*>(data) - kHeader;
  size_t bytes = *static_cast<size_t*>(start);
  bytes > kLargestMalloc ? void(munmap(start, kHeader + bytes)) : c10::free_cpu(start);
}

void taken(void* data, size_t bytes, int device) noexcept {
  if (!on_taken || !order::is_python_thread()) return;
  PyGILState_STATE gil = PyGILState_Ensure();
  std::unique_lock lock(mutex);
  std::vector<void*> gone = std::exchange(freed, {});
  lock.unlock();
  PyObject* addresses = PyList_New(gone.size());
  for (size_t i = 0; i < gone.size(); i++) PyList_SET_ITEM(addresses, i, PyLong_FromVoidPtr(gone[i]));
  PyObject* result = PyObject_CallFunction(on_taken, "NniN", PyLong_FromVoidPtr(data), bytes, device, addresses);
  result ? Py_DECREF(result) : order::raise_soon();
  PyGILState_Release(gil);
}

// A tensor may be freed at any point of any thread, so Python hears of it later.
void given_back(void* data) noexcept {
  if (!on_taken) return;
  std::lock_guard lock(mutex);
  freed.push_back(data);
}

EVERYRANK_EXPORT void everyrank_allocate_lazily() { c10::SetCPUAllocator(new HostMemory, 1); }

// The function is kept for ever.
EVERYRANK_EXPORT void everyrank_watch_blocks(PyObject* function) {
  Py_INCREF(function);
  on_taken = function;
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(), on_taken = nullptr; });
}

}  // namespace everyrank::hollow
