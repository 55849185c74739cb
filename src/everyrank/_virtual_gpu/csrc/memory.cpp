// Device memory is host memory that is counted for each device.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <iomanip>
#include <mutex>
#include <sstream>

#include "device.h"
#include "order.h"

namespace everyrank {

using c10::DataPtr;
using c10::Device;
using c10::DeviceIndex;
using c10::Storage;

namespace {

struct Count {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void add(int64_t amount) {
    current += amount;
    peak = std::max(peak, current);
    (amount > 0 ? allocated : freed) += std::abs(amount);
  }
};

// memory.py reads this as an array of integers.
struct Usage {
  Count blocks, bytes, requested;
  int64_t refusals = 0, limit = 0;
};

std::mutex usage_lock;
Usage usages[kMostDevices];

// As torch's caching allocator rounds, so that memory_allocated() gives the figure of a real device.
int64_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }

std::string readable(double bytes) {
  int unit = 0;
  for (; bytes >= 1024 && unit < 3; unit++) bytes /= 1024;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit ? 2 : 0) << bytes << ' '
       << std::array{"bytes", "KiB", "MiB", "GiB"}[unit];
  return text.str();
}

void count(DeviceIndex index, size_t bytes, int sign) {
  std::lock_guard lock(usage_lock);
  Usage& usage = usages[index];
  if (sign > 0 && rounded(bytes) > usage.limit - usage.bytes.current) {
    usage.refusals++;
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", readable(rounded(bytes)), ". Virtual GPU ",
                             int(index), " allows this process ", readable(usage.limit), ", of which ",
                             readable(usage.bytes.current), " is allocated."));
  }
  usage.blocks.add(sign);
  usage.bytes.add(sign * rounded(bytes));
  usage.requested.add(sign * int64_t(bytes));
}

struct Block {
  void* data;
  c10::DeleterFnPtr release;
  size_t bytes;
  DeviceIndex index;
  // One for all views, so that CPU kernels see which arguments overlap.
  Storage host;
};

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  count(block->index, block->bytes, -1);
  order::freed(block->data, block->release);
}

Storage borrowing(const void* data, size_t bytes) {
  return Storage(Storage::use_byte_size_t(), bytes, DataPtr(const_cast<void*>(data), c10::kCPU),
                 c10::GetDefaultCPUAllocator(), true);
}

// The bytes have been counted.
DataPtr make_block(void* data, c10::DeleterFnPtr release, size_t bytes, Device device) {
  DataPtr owner(data, new Block{data, release, bytes, device.index(), borrowing(data, bytes)}, free_block, device);
  order::allocated(data, bytes, current_stream(device));
  note_memory_on(device.index());
  return owner;
}

DataPtr allocate_on(Device device, size_t bytes) {
  if (bytes == 0) return DataPtr(nullptr, device);
  count(device.index(), bytes, +1);
  void* data;
  try {
    data = c10::alloc_cpu(bytes);
  } catch (...) {
    count(device.index(), bytes, -1);
    throw;
  }
  return make_block(data, c10::free_cpu, bytes, device);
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
  count(device.index(), bytes, +1);
  c10::DeleterFnPtr release = theirs.get_deleter();
  return make_block(theirs.release_context(), release, bytes, device);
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

// Tensors that a rank inherits stay counted.
void restart_memory_counts(int64_t limit) {
  std::lock_guard lock(usage_lock);
  for (Usage& usage : usages) {
    for (Count* each : {&usage.blocks, &usage.bytes, &usage.requested})
      *each = {each->current, each->current, each->current, 0};
    usage.refusals = 0;
    usage.limit = limit;
  }
}

EVERYRANK_EXPORT void everyrank_resize_storage(c10::StorageImpl* storage, int64_t bytes) {
  raising_in_python([&] {
    TORCH_CHECK(bytes >= 0, "Trying to resize storage to the negative size ", bytes);
    resize_storage(Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)), bytes);
  });
}

EVERYRANK_EXPORT void everyrank_read_usage(int index, Usage* into) {
  std::lock_guard lock(usage_lock);
  *into = usages[index];
}

EVERYRANK_EXPORT void everyrank_limit_memory(int index, int64_t bytes) {
  std::lock_guard lock(usage_lock);
  usages[index].limit = bytes;
}

EVERYRANK_EXPORT void everyrank_reset_usage(int index, int peaks) {
  std::lock_guard lock(usage_lock);
  Usage& usage = usages[index];
  for (Count* each : {&usage.blocks, &usage.bytes, &usage.requested}) {
    if (peaks)
      each->peak = each->current;
    else
      each->allocated = each->freed = usage.refusals = 0;
  }
}

}  // namespace everyrank
