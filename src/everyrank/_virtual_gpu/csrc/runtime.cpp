// What torch asks of the CUDA runtime: the current device, streams, events and generators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <chrono>
#include <cstring>

#include "caching_allocator.h"
#include "device.h"
#include "order.h"

PyObject* THPGenerator_Wrap(const at::Generator&);

namespace everyrank {

using c10::Device;
using c10::DeviceIndex;
using c10::kCUDA;
using c10::Stream;
using c10::StreamId;

namespace {

std::atomic<int> visible{0};
// Asking for the number of devices starts the driver, which is enough to spoil a fork.
std::atomic<bool> driver_started{false}, in_use{false}, bad_fork{false};
std::atomic<bool> has_memory[kMostDevices];
void (*on_first_use)();
void (*on_first_memory)(int);

thread_local DeviceIndex current_device = 0;
thread_local StreamId current_streams[kMostDevices] = {};

// Streams are handed out in turn, as torch's own are. The default one is 0, and an id's last two bits are the priority.
struct StreamPool {
  StreamId first, size;
  std::atomic<StreamId> taken[kMostDevices] = {};

  Stream next(DeviceIndex index, int priority) {
    StreamId id = 4 * (first + taken[index]++ % size) + std::clamp(-priority, 0, 3);
    return Stream(Stream::UNSAFE, Device(kCUDA, index), id);
  }
};
// torch's internals take a stream for each callback, and must not come round to one that the user holds.
StreamPool internal_streams{1, 32}, user_streams{33, 32};

struct TimedEvent {
  order::Event* order = order::new_event();
  std::chrono::steady_clock::time_point recorded;
  ~TimedEvent() { order::delete_event(order); }
};

order::Event* order_of(void* event) { return event ? static_cast<TimedEvent*>(event)->order : nullptr; }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }

  // The first backward pass starts a thread for each device, even on the CPU, and no later fork can run one. So there
  // are no devices here until they are used.
  DeviceIndex deviceCount() const noexcept override { return in_use ? visible.load() : 0; }

  Device getDevice() const override { return Device(kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = checked_index(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, Device(kCUDA, checked_index(device.index())));
  }
  Stream getStreamFromGlobalPool(Device device, bool high_priority) const override {
    return internal_streams.next(checked_index(device.index()), -high_priority);
  }
  Stream getNewStream(Device device, int priority) const override {
    return user_streams.next(checked_index(device.index()), priority);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    Stream before = current_stream(stream.device());
    current_streams[before.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const Stream& stream) const override { return order::query_stream(stream); }
  bool isStreamCapturing(const Stream& stream) const { return order::capture_pool(stream); }
  void synchronizeStream(const Stream& stream) const override {
    use_cuda();
    order::synchronize_stream(stream);
  }
  void synchronizeDevice(DeviceIndex index) const override { order::synchronize_device(checked_index(index)); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_use(data, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex index, c10::EventFlag) const override {
    use_cuda();
    TORCH_CHECK(index == -1 || index == stream.device_index(), "Event device index ", int(index),
                " does not match recording stream's device index ", int(stream.device_index()), ".");
    if (!*event) *event = new TimedEvent;
    order::record_event(order_of(*event), stream);
    static_cast<TimedEvent*>(*event)->recorded = std::chrono::steady_clock::now();
  }
  void block(void* event, const Stream& stream) const override {
    if (event) order::wait_event(order_of(event), stream);
  }
  bool queryEvent(void* event) const override { return !event || order::query_event(order_of(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) order::synchronize_event(order_of(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<TimedEvent*>(event); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    auto between = static_cast<TimedEvent*>(end)->recorded - static_cast<TimedEvent*>(start)->recorded;
    return std::chrono::duration<double, std::milli>(between).count();
  }
};

// Its state is a seed and an offset, as that of CUDA's generator is: DTensor edits those 16 bytes.
struct SeedAndOffset final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };
  // The two graphsafe methods let several generators have one.
  std::shared_ptr<State> state = std::make_shared<State>();

  // With no dispatch key, it reaches a CPU kernel that it is given to, which refuses it in torch's own words.
  explicit SeedAndOffset(DeviceIndex index) : GeneratorImpl(Device(kCUDA, index), c10::DispatchKeySet()) {}

  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  uint64_t get_offset() const override { return state->offset; }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State) || bytes.numel() == sizeof(uint64_t), "RNG state is wrong size");
    state->offset = 0;
    std::memcpy(static_cast<void*>(state.get()), bytes.data(), bytes.numel());
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({int64_t(sizeof(State))}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* twin = new SeedAndOffset(device_.index());
    *twin->state = *state;
    return twin;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto sharer = c10::make_intrusive<SeedAndOffset>(device_.index());
    sharer->state = state;
    return sharer;
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state = static_cast<SeedAndOffset&>(*other).state;
  }
};

at::Generator& default_generator(DeviceIndex index) {
  static auto* generators = new at::Generator[kMostDevices];
  static std::once_flag made[kMostDevices];
  std::call_once(made[index], [&] { (generators[index] = at::make_generator<SeedAndOffset>(index)).seed(); });
  return generators[index];
}

// SplitMix64's finaliser.
uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Methods that only some versions of torch declare carry no `override`.
struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const { return true; }
  bool isAvailable() const { return visible > 0; }
  bool hasCUDA() const override { return visible > 0; }
  int getNumGPUs() const override { return visible; }
  DeviceIndex deviceCount() const override { return visible; }
  DeviceIndex current_device() const override { return everyrank::current_device; }
  DeviceIndex getCurrentDevice() const override { return everyrank::current_device; }
  bool hasPrimaryContext(DeviceIndex) const override { return in_use; }
  void deviceSynchronize(DeviceIndex index) const override { order::synchronize_device(checked_index(index)); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return order::is_pinned(data); }
  Device getDeviceFromPtr(void*) const override { return Device(kCUDA, everyrank::current_device); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(checked_index(index));
  }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<SeedAndOffset>(index); }
  std::string showConfig() const override { return "  - everyrank's virtual GPUs\n"; }
};
// It takes the place of torch's own, which has no fields either.
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));

}  // namespace

void use_cuda() {
  TORCH_CHECK(!bad_fork,
              "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
              "'spawn' start method");
  if (!in_use) on_first_use();
  TORCH_CHECK(in_use, "No CUDA GPUs are available");
}

DeviceIndex checked_index(DeviceIndex index) {
  use_cuda();
  if (index < 0) return current_device;
  TORCH_CHECK(index < visible, "CUDA error: invalid device ordinal\ncuda:", int(index),
              " was asked for, and this process sees ", visible.load(),
              " virtual GPU(s). A device's index counts within its node: use LOCAL_RANK, not RANK.");
  return index;
}

Stream current_stream(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_device;
  return Stream(Stream::UNSAFE, Device(kCUDA, index), current_streams[index]);
}

void note_memory_on(DeviceIndex index) {
  if (!has_memory[index] && !has_memory[index].exchange(true)) on_first_memory(index);
}

at::Generator draw_from(at::Generator source, uint64_t step) {
  TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              source.device().type(), "'");
  uint64_t key;
  {
    std::lock_guard lock(source.mutex());
    key = scramble(scramble(source.current_seed() + 1) + source.get_offset());
    source.set_offset(source.get_offset() + step);
  }
  // The twister's own seeding takes only 32 bits, so two operators of a long run would draw the same numbers.
  auto generator = at::make_generator<at::CPUGeneratorImpl>(key);
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl->engine();
  auto data = engine.data();
  for (auto& word : data.state_) word = scramble(key += 0x9e3779b97f4a7c15);
  engine.set_data(data);
  impl->set_engine(engine);
  return generator;
}

EVERYRANK_EXPORT void everyrank_install(void (*first_use)(), void (*first_memory)(int)) {
  raising_in_python([&] {
    on_first_use = first_use;
    on_first_memory = first_memory;
    c10::impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)].store(new Guard);
    c10::SetAllocator(kCUDA, device_allocator(), UINT8_MAX);
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
    pthread_atfork(nullptr, nullptr, [] { bad_fork = driver_started.load(); });
    register_kernels();
    serve_clients();
  });
}

EVERYRANK_EXPORT void everyrank_reset(int devices, int64_t memory) {
  visible = devices;
  driver_started = in_use = bad_fork = false;
  current_device = 0;
  std::fill_n(current_streams, kMostDevices, 0);
  for (auto& flag : has_memory) flag = false;
  cache::restart(memory);
}

EVERYRANK_EXPORT void everyrank_start_driver(int devices) {
  visible = devices;
  driver_started = true;
}

EVERYRANK_EXPORT void everyrank_begin_use() {
  raising_in_python([] {
    if (!in_use.exchange(true)) give_autograd_its_threads(visible);
  });
}

EVERYRANK_EXPORT int everyrank_is_bad_fork() { return bad_fork; }

EVERYRANK_EXPORT int everyrank_get_device() { return current_device; }

EVERYRANK_EXPORT void everyrank_set_device(int index) {
  raising_in_python([&] { current_device = checked_index(std::min(index, kMostDevices - 1)); });
}

EVERYRANK_EXPORT int64_t everyrank_get_stream(int index) {
  int64_t id = 0;
  raising_in_python([&] { id = current_streams[checked_index(std::min(index, kMostDevices - 1))]; });
  return id;
}

EVERYRANK_EXPORT void everyrank_set_stream(int index, int64_t id) {
  raising_in_python([&] { current_streams[current_device = checked_index(index)] = id; });
}

EVERYRANK_EXPORT void everyrank_synchronize() {
  raising_in_python([] { order::synchronize_device(checked_index(-1)); });
}

EVERYRANK_EXPORT PyObject* everyrank_generator(int index, int is_default) {
  return THPGenerator_Wrap(is_default ? default_generator(index) : at::make_generator<SeedAndOffset>(index));
}

}  // namespace everyrank
