// Device memory is host memory. Each block also has a place in the model of the caching allocator, which counts it.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "caching_allocator.h"
#include "device.h"
#include "hollow.h"
#include "order.h"

namespace everyrank {

using c10::DataPtr;
using c10::Device;
using c10::Storage;

namespace {

// Off while Python computes in several steps what is one kernel on a card.
thread_local bool counting = true;

// A card may have more memory than the host, and malloc refuses that much even if it is never touched.
constexpr size_t kLargestMalloc = size_t(1) << 30;

struct Block {
  void* data;
  c10::DeleterFnPtr release;
  cache::Place* place;
  // One for all views, so that CPU kernels see which arguments overlap.
  Storage host;
};

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (block->place) hollow::given_back(block->data);
  order::Past past = order::freed(block->data, block->release);
  if (block->place) cache::give_back(block->place, std::move(past));
}

Storage borrowing(const void* data, size_t bytes) {
  return Storage(Storage::use_byte_size_t(), bytes, DataPtr(const_cast<void*>(data), c10::kCPU),
                 c10::GetDefaultCPUAllocator(), true);
}

cache::Grant take_place(Device device, size_t bytes) {
  return counting ? cache::take(current_stream(device), bytes) : cache::Grant{nullptr, true, {}};
}

DataPtr make_block(cache::Grant grant, void* data, c10::DeleterFnPtr release, size_t bytes, Device device) {
  DataPtr owner(data, new Block{data, release, grant.place, borrowing(data, bytes)}, free_block, device);
  order::allocated(data, bytes, current_stream(device), grant.small, std::move(grant.earlier));
  note_memory_on(device.index());
  if (grant.place) hollow::taken(data, bytes, device.index());
  return owner;
}

DataPtr allocate_on(Device device, size_t bytes) {
  if (bytes == 0) return DataPtr(nullptr, device);
  cache::Grant grant = take_place(device, bytes);
  bool huge = bytes > kLargestMalloc || hollow::is_on();
  void* data;
  try {
    data = huge ? hollow::allocate(bytes) : c10::alloc_cpu(bytes);
  } catch (...) {
    if (grant.place) cache::give_back(grant.place, nullptr);
    throw;
  }
  return make_block(std::move(grant), data, huge ? hollow::release : c10::free_cpu, bytes, device);
}

DataPtr take_over(const Storage& host, Device device) {
  size_t bytes = host.nbytes();
  DataPtr& theirs = host.mutable_data_ptr();
  if (bytes == 0 || !theirs) return DataPtr(nullptr, device);
  if (theirs.get() != theirs.get_context()) {
    DataPtr copy = allocate_on(device, bytes);
    std::memcpy(copy.get(), theirs.get(), bytes);
    return copy;
  }
  cache::Grant grant = take_place(device, bytes);
  c10::DeleterFnPtr release = theirs.get_deleter();
  return make_block(std::move(grant), theirs.release_context(), release, bytes, device);
}

struct DeviceMemory final : c10::Allocator {
  DataPtr allocate(size_t bytes) override { return allocate_on(Device(c10::kCUDA, checked_index(-1)), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    order::Kernel copy(current_stream(c10::kCUDA), "a copy of a storage");
    copy.read(from, bytes);
    copy.write(to, bytes);
    std::memcpy(to, from, bytes);
  }
};

struct PinnedMemory final : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    use_cuda();
    if (bytes == 0) return DataPtr(nullptr, c10::kCPU);
    void* data = order::allocate_pinned(bytes);
    return DataPtr(data, data, order::free_pinned, c10::kCPU);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

// Neither is destroyed, since tensors outlive static objects.
c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceMemory;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedMemory;
  return allocator;
}

Storage host_storage(const Storage& on_device) {
  const DataPtr& data = on_device.data_ptr();
  Block* block = data.cast_context<Block>(free_block);
  // A kernel that grew an argument and then raised has left the block's own storage with other bytes.
  if (block && block->host.data() == data.get() && block->host.nbytes() == on_device.nbytes()) return block->host;
  return borrowing(data.get(), on_device.nbytes());
}

Storage device_storage(const Storage& result, Device device) {
  return Storage(Storage::use_byte_size_t(), result.nbytes(), take_over(result, device), device_allocator(), true);
}

void follow_resize(const Storage& on_device, const Storage& host) {
  if (host.data() == on_device.data()) return;
  on_device.set_data_ptr_noswap(take_over(host, on_device.device()));
  on_device.set_nbytes(host.nbytes());
}

void resize_storage(const Storage& on_device, size_t bytes) {
  TORCH_CHECK(on_device.resizable(), "Trying to resize storage that is not resizable");
  use_cuda();
  DataPtr fresh = allocate_on(on_device.device(), bytes);
  if (size_t kept = std::min(bytes, on_device.nbytes())) {
    order::Kernel copy(current_stream(on_device.device()), "aten::resize_");
    copy.read(on_device.data(), kept);
    copy.write(fresh.get(), kept);
    std::memcpy(fresh.get(), on_device.data(), kept);
  }
  on_device.set_data_ptr_noswap(std::move(fresh));
  on_device.set_nbytes(bytes);
}

void record_use(const DataPtr& data, c10::Stream stream) {
  order::record_stream(data.get(), stream);
  if (Block* block = data.cast_context<Block>(free_block); block && block->place)
    cache::record_stream(block->place, stream);
}

EVERYRANK_EXPORT int everyrank_set_counting(int on) { return std::exchange(counting, on); }

EVERYRANK_EXPORT void everyrank_resize_storage(c10::StorageImpl* storage, int64_t bytes) {
  raising_in_python([&] {
    TORCH_CHECK(bytes >= 0, "Trying to resize storage to the negative size ", bytes);
    resize_storage(Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)), bytes);
  });
}

}  // namespace everyrank
