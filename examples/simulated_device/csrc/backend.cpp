// simccl: a c10d backend for the simulated device, which hands its tensors' memory to gloo.

#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace sim {
namespace {

using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using Lists = std::vector<Tensors>;
using Handle = c10::intrusive_ptr<Work>;

// gloo's work, with the device's tensors as its result.
struct DeviceWork final : Work {
  DeviceWork(Handle inner, Tensors outputs) : inner(std::move(inner)), outputs(std::move(outputs)) {}
  bool wait(std::chrono::milliseconds timeout) override { return inner->wait(timeout); }
  bool isCompleted() override { return inner->isCompleted(); }
  bool isSuccess() const override { return inner->isSuccess(); }
  std::exception_ptr exception() const override { return inner->exception(); }
  int sourceRank() const override { return inner->sourceRank(); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto finish = [outputs = outputs](c10::ivalue::Future& done) {
      done.value();  // Throws what gloo threw.
      return c10::IValue(outputs);
    };
    return inner->getFuture()->then(finish, c10::ListType::ofTensors());
  }
  Handle inner;
  Tensors outputs;
};

at::Tensor host(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.device().type() == kType, "simccl takes sim tensors, not ", tensor.device());
  return on_host(tensor);
}

template <typename T>
std::vector<T> host(const std::vector<T>& items) {
  std::vector<T> aliases;
  for (const auto& item : items) aliases.push_back(host(item));
  return aliases;
}

Tensors flat(const at::Tensor& tensor) { return {tensor}; }
Tensors flat(const Tensors& tensors) { return tensors; }
Tensors flat(const Lists& lists) {
  Tensors all;
  for (const auto& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

#define IN_PLACE(name, Options)                                                    \
  Handle name(Tensors& tensors, const Options& options) override {                 \
    auto aliases = host(tensors);                                                  \
    return c10::make_intrusive<DeviceWork>(gloo->name(aliases, options), tensors); \
  }

#define OUT_OF_PLACE(name, Output, Input, Options)                                       \
  Handle name(Output& output, Input& input, const Options& options) override {           \
    auto to = host(output);                                                              \
    auto from = host(input);                                                             \
    return c10::make_intrusive<DeviceWork>(gloo->name(to, from, options), flat(output)); \
  }

#define WITH_PEER(name)                                                              \
  Handle name(Tensors& tensors, int peer, int tag) override {                        \
    auto aliases = host(tensors);                                                    \
    return c10::make_intrusive<DeviceWork>(gloo->name(aliases, peer, tag), tensors); \
  }

struct Simccl final : Backend {
  explicit Simccl(Backend* inner)
      : Backend(inner->getRank(), inner->getSize()), gloo(c10::intrusive_ptr<Backend>::reclaim_copy(inner)) {}

  ~Simccl() override {
    // gloo joins its threads, which may need the GIL to drop a tensor or to run a callback.
    std::optional<pybind11::gil_scoped_release> released;
    if (Py_IsInitialized() && PyGILState_Check()) released.emplace();
    gloo.reset();
  }

  const std::string getBackendName() const override { return "simccl"; }

  IN_PLACE(broadcast, BroadcastOptions)
  IN_PLACE(allreduce, AllreduceOptions)
  IN_PLACE(allreduce_coalesced, AllreduceCoalescedOptions)
  IN_PLACE(reduce, ReduceOptions)
  OUT_OF_PLACE(allgather, Lists, Tensors, AllgatherOptions)
  OUT_OF_PLACE(_allgather_base, at::Tensor, at::Tensor, AllgatherOptions)
  OUT_OF_PLACE(allgather_coalesced, Lists, Tensors, AllgatherOptions)
  OUT_OF_PLACE(allgather_into_tensor_coalesced, Tensors, Tensors, AllgatherOptions)
  OUT_OF_PLACE(gather, Lists, Tensors, GatherOptions)
  OUT_OF_PLACE(scatter, Tensors, Lists, ScatterOptions)
  OUT_OF_PLACE(reduce_scatter, Tensors, Lists, ReduceScatterOptions)
  OUT_OF_PLACE(_reduce_scatter_base, at::Tensor, at::Tensor, ReduceScatterOptions)
  OUT_OF_PLACE(reduce_scatter_tensor_coalesced, Tensors, Tensors, ReduceScatterOptions)
  OUT_OF_PLACE(alltoall, Tensors, Tensors, AllToAllOptions)
  WITH_PEER(send)
  WITH_PEER(recv)

  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits, const AllToAllOptions& options) override {
    auto to = host(output), from = host(input);
    auto work = gloo->alltoall_base(to, from, output_splits, input_splits, options);
    return c10::make_intrusive<DeviceWork>(work, flat(output));
  }

  Handle recvAnysource(Tensors& tensors, int tag) override {
    auto aliases = host(tensors);
    return c10::make_intrusive<DeviceWork>(gloo->recvAnysource(aliases, tag), tensors);
  }

  Handle barrier(const BarrierOptions& options) override { return gloo->barrier(options); }

  c10::intrusive_ptr<Backend> gloo;
};

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.def("started", &started);
  m.def("in_bad_fork", &in_bad_fork);
  m.def("current", [] { return int(current()); });
  m.def("count", [] { return visible().size(); });
  m.def("number", [](size_t index) { return visible().at(index); });
  m.def("over", [](Backend* gloo) -> c10::intrusive_ptr<Backend> { return c10::make_intrusive<Simccl>(gloo); });
}

}  // namespace sim
