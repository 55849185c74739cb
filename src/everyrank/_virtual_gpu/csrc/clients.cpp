// Parts of torch that keep a table of devices of their own: autograd's threads, DDP's timer, gloo, and attention.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <c10/core/AutogradState.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device.h"
#include "order.h"

namespace gloo {
class Context;
}

namespace everyrank {

using at::Tensor;

namespace {

struct HostTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    auto from = getTimestamp(start), to = getTimestamp(end);
    return from && to && *from <= *to ? std::optional(*to - *from) : std::nullopt;
  }
};

// Gloo copies CUDA tensors through pinned memory, with code that every build has, except that newer versions keep
// all_reduce in the CUDA library. The CPU's all_reduce serves, since the bytes are on the host. Wheels lack gloo's
// headers, so the registry is found by name, and its type is spelled out here.
void serve_gloo() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = library ? dlsym(library, "_ZN4c10d21GlooAllreduceRegistryEv") : nullptr;
  if (!symbol) return;
  // The timeout came later than the registry. It travels in a register or a stack slot that older code ignores.
  using Registry = c10::Registry<c10::DeviceType, c10::intrusive_ptr<c10::intrusive_ptr_target>,
                                 std::shared_ptr<gloo::Context>, std::vector<Tensor>&, c10d::ReduceOp, uint32_t,
                                 uint64_t, std::chrono::milliseconds>;
  Registry* registry = reinterpret_cast<Registry* (*)()>(symbol)();
  auto create = [registry](std::shared_ptr<gloo::Context> context, std::vector<Tensor>& tensors, c10d::ReduceOp op,
                           uint32_t tag, uint64_t sequence, std::chrono::milliseconds timeout) {
    for (const Tensor& tensor : tensors) {
      c10::Stream stream = current_stream(tensor.device());
      if (!tensor.is_sparse()) order::Kernel(stream, "gloo's all_reduce").write(tensor.unsafeGetTensorImpl());
      order::synchronize_stream(stream);
    }
    return registry->Create(c10::kCPU, std::move(context), tensors, op, tag, sequence, timeout);
  };
  registry->Register(c10::kCUDA, create, c10::REGISTRY_PREFERRED);
}

// attention/choice.py chooses. Subclasses and modes are passed by, as they are on a card.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double dropout, bool is_causal, std::optional<double> scale, bool grouped) {
  return at::_ops::_fused_sdp_choice::redispatch(c10::DispatchKeySet(c10::DispatchKey::CUDA), query, key, value, mask,
                                                 dropout, is_causal, scale, grouped);
}

struct EngineInside : torch::autograd::Engine {
  static void provide(torch::autograd::Engine& engine, size_t devices) {
    bool has_run = engine.*&EngineInside::thread_pool_shared_ != nullptr;
    size_t threads = (engine.*&EngineInside::device_ready_queues_).size();
    if (!has_run || threads >= devices) return;
    if (threads == 0)
      (engine.*&EngineInside::start_device_threads)();
    else
      c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  }
};

}  // namespace

void serve_clients() {
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](c10::Device) { return std::make_unique<HostTimer>(); }, c10::REGISTRY_PREFERRED);
  serve_gloo();
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}

// The engine counts devices once, in the first backward pass, which may have come before there were any. It cannot
// add to threads that it has, so a process that is later given more devices runs backward on the calling thread.
void give_autograd_its_threads(int devices) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  EngineInside::provide(torch::autograd::Engine::get_default_engine(), devices);
}

}  // namespace everyrank
