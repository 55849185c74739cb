// The order of work on streams: what is known to happen before what, and which accesses are therefore races.
//
// Most kernels run at once on the thread that launches them. NCCL calls, and kernels that are queued behind them, run
// later on threads of their own. These functions are told of everything that orders work on a real GPU. All may be
// called from any thread, with or without the GIL. They may take the GIL or block, so the caller must hold no lock.
#pragma once

#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace c10 {
struct TensorImpl;
}

namespace everyrank::order {

// Events. The guard keeps an Event* in torch's void*, made at the first record. A null event is complete.
struct Event;
Event* new_event();
void delete_event(Event* event) noexcept;
void record_event(Event* event, c10::Stream stream);
void wait_event(const Event* event, c10::Stream waiter);
// A record on `other` and a wait on `waiter`, in one step.
void wait_stream(c10::Stream waiter, c10::Stream other);

// The host waits. These raise what CUDA raises during the capture of a graph, and under set_sync_debug_mode.
void synchronize_stream(c10::Stream stream);
void synchronize_event(const Event* event);
void synchronize_device(c10::DeviceIndex device);
// The guard returns these answers as they are. Work that nothing has waited for is unfinished the first few times that
// it is asked about, and for as long as an NCCL call before it is. They never block.
bool query_stream(c10::Stream stream);
bool query_event(const Event* event);
// Whether the host knows that it is complete. Asking orders nothing.
bool is_complete(const Event* event);

// The private pool of the graph that is being captured on this stream. Zero if none is.
uint64_t capture_pool(c10::Stream stream);

// The work on a freed block that the host did not know to be complete. Null if there was none.
struct Remains;
using Past = std::shared_ptr<Remains>;

// Device memory. Call `allocated` for each block that is not empty, with the current stream of the block's device.
// `small` says which of the allocator's two pools it is from, and `earlier` is of those who last had its place.
void allocated(void* block, size_t bytes, c10::Stream stream, bool small = true, std::vector<Past> earlier = {});
// Call this instead of giving the block back to the system. It calls `release(block)`, at once or, if queued work or a
// graph still uses the bytes, later and from another thread. Count the memory as free at once.
Past freed(void* block, void (*release)(void*)) noexcept;
// For Tensor.record_stream and the guard's recordDataPtrOnStream. `data` may point anywhere in a block, or be null.
void record_stream(const void* data, c10::Stream stream);

// Pinned host memory must come from here, so that the host's own reads and writes are seen.
void* allocate_pinned(size_t bytes);
void free_pinned(void* block) noexcept;
bool is_pinned(const void* data);

struct Site;
struct Touches;

// One kernel or copy that runs now, on this thread. Make it before the CPU's code runs, and keep it until that has
// returned. `name` must live for ever. order_launch.h is for those that can also run later.
class Kernel {
 public:
  Kernel(c10::Stream stream, const char* name);
  Kernel(c10::Stream stream, const char* name, const Site& site);
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  ~Kernel();

  // These block until queued work has finished with the bytes. Memory that is neither a device's nor pinned is ignored.
  void read(const void* data, size_t bytes);
  void write(const void* data, size_t bytes);
  void write(const c10::TensorImpl* tensor);
  // This does not block: call `wait_for` first.
  void touch(const Touches& touches);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace everyrank::order
