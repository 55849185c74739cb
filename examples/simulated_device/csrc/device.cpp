// A PrivateUse1 device whose memory is the host's and whose kernels are the CPU's.
// It keeps the habits of CUDA that matter to a test harness: a visibility variable that is read once,
// a runtime that a fork spoils, a current device, and tensors that do not mix between devices.

#include "device.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <sstream>

namespace sim {
namespace {

constexpr int kInstalled = 4;
std::atomic<pid_t> started_in{0};
thread_local c10::DeviceIndex current_index = 0;

// As with CUDA, the list ends at the first entry that names no new device.
std::vector<int> start() {
  started_in = getpid();
  const char* variable = std::getenv("SIM_VISIBLE_DEVICES");
  std::istringstream entries(variable ? variable : "0,1,2,3");
  std::vector<int> found;
  for (int number; entries >> number; entries.ignore()) {
    if (number < 0 || number >= kInstalled || std::count(found.begin(), found.end(), number)) break;
    found.push_back(number);
  }
  return found;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device getDevice() const override { return {kType, current_index}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = device.index(); }
  void setDevice(c10::Device device) const override {
    const int index = device.index(), count = visible().size();
    TORCH_CHECK(index < count, "sim: invalid device index ", index, " with ", count, " visible");
    if (index >= 0) current_index = index;
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return in_bad_fork() ? 0 : visible().size(); }

  // Kernels finish before they return, so there is one stream and nothing to wait for.
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override { visible(); }
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!visible().empty(), "sim: no device is visible");
    void* memory = c10::alloc_cpu(bytes);
    return {memory, memory, &c10::free_cpu, c10::Device(kType, current_index)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

// Pinning changes nothing here, but DDP checks that what it asked for is pinned.
struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline std::set<const void*> blocks;
  static void release(void* memory) {
    const std::lock_guard lock(mutex);
    blocks.erase(memory);
    c10::free_cpu(memory);
  }
  c10::DataPtr allocate(size_t bytes) override {
    const std::lock_guard lock(mutex);
    void* memory = c10::alloc_cpu(bytes);
    blocks.insert(memory);
    return {memory, memory, &release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned;

struct Hooks final : at::PrivateUse1HooksInterface {
  // These two do not say `override`, because torch 2.6 lacks them.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return !visible().empty(); }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return started(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* memory) const override {
    const std::lock_guard lock(pinned.mutex);
    return pinned.blocks.count(memory) > 0;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    const c10::DeviceGuard guard(storage.device());
    auto memory = allocator.allocate(bytes);
    if (const auto kept = std::min(bytes, storage.nbytes())) allocator.copy_data(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
} hooks;

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
[[maybe_unused]] const bool registered =
    (c10::SetAllocator(kType, &allocator), at::RegisterPrivateUse1HooksInterface(&hooks), true);

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool) {
  on_host(target).copy_(on_host(source));
  return target;
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  if (target.sizes() != source.sizes()) target.resize_(source.sizes());
  return copy_from(source, target, false);
}

// For operators that only touch a tensor's shape or storage, where a copy would break the aliasing.
void in_place_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::DeviceGuard guard(stack->at(stack->size() - op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void by_copy_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> device;
  for (const auto& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const auto& tensor = value.toTensor();
    if (tensor.is_cpu() && (tensor.dim() == 0 || !tensor.is_floating_point())) continue;  // Scalars and indices.
    TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *device, " and ", tensor.device(), " in ", op.schema().name());
    device = tensor.device();
  }
  at::native::cpu_fallback(op, stack);
}

}  // namespace

bool started() { return started_in != 0; }
bool in_bad_fork() { return started() && started_in != getpid(); }
c10::DeviceIndex current() { return current_index; }

const std::vector<int>& visible() {
  static const std::vector<int> numbers = start();
  TORCH_CHECK(!in_bad_fork(), "sim: cannot be used in a process that was forked after the runtime had started");
  return numbers;
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                             [storage = tensor.storage()](void*) {}, tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  for (const char* name : {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                           "resize_", "set_.source_Storage", "set_.source_Storage_storage_offset",
                           "set_.source_Tensor", "is_set_to", "_local_scalar_dense"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&in_place_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&by_copy_on_cpu>()); }

// Older torch has no autograd fallback for this device, and the collectives need one.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, m) {
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::AutogradPrivateUse1)) {
    m.fallback(torch::CppFunction::makeFallthrough());
  }
}

}  // namespace sim
