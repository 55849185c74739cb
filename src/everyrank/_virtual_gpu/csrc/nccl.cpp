// The c10d backend named nccl, which passes each call to Python (nccl/group.py), and the Python module of the stream
// checker. They share a file because each would spend most of its time compiling the same headers.
#pragma GCC optimize("O0")

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "order_calls.h"

// For methods that older versions of torch lack. On those that have them, a changed signature must not go unnoticed.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
#define OVERRIDE_SINCE_2_13 override
#else
#define OVERRIDE_SINCE_2_13
#endif

namespace everyrank {

// In kernels.cpp. A CPU tensor over the same bytes, which it does not own.
at::Tensor kept_view(const at::Tensor& tensor);

namespace {

using at::Tensor;
using c10::intrusive_ptr;
using Tensors = std::vector<Tensor>;
using Lists = std::vector<Tensors>;
using WorkPtr = intrusive_ptr<c10d::Work>;

// Set by `watch`, and kept for ever.
py::handle on_race, call_queue, set_eval_frame;

// Goes around each call of our Python, which may come from compiled code and must not be traced with it.
struct InPython {
  py::gil_scoped_acquire gil;
  py::object compiler = set_eval_frame(py::none());
  ~InPython() { set_eval_frame(compiler); }
};

py::object describe(const order::Place& place) {
  if (!place.code) return py::none();
  return py::make_tuple(py::handle(static_cast<PyObject*>(place.code)), place.instruction);
}

py::object describe(const order::Site& site) {
  return py::make_tuple(describe(site.user), describe(site.library), site.backward);
}

py::object describe(const order::Party& party) {
  return py::make_tuple(party.name, party.write, party.device, party.stream, describe(party.site));
}

void report(const order::Race& race) noexcept {
  InPython python;
  try {
    on_race(static_cast<int>(race.kind), describe(race.earlier), describe(race.later), describe(race.freed),
            race.read, race.source);
  } catch (py::error_already_set& error) {
    // This may be inside a signal handler, or a call that is half queued.
    error.restore();
    order::raise_soon();
  }
}

void wait(const order::Calls& calls, double seconds) {
  InPython python;
  call_queue.attr("wait")(calls, seconds);
}

bool end_soon(const order::Calls& calls) {
  InPython python;
  return call_queue.attr("end_soon")(calls).cast<bool>();
}

void submit(const char* name, std::function<void()> compute, order::Enqueue enqueue) {
  InPython python;
  call_queue.attr("submit_kernel")(name, py::cpp_function(compute, py::call_guard<py::gil_scoped_release>()),
                                   py::cpp_function(enqueue));
}

// Any thread may copy this, or drop it.
std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (!Py_IsInitialized()) return;
            py::gil_scoped_acquire gil;
            delete held;
          }};
}

const char* for_ever(const std::string& name) {
  static auto& names = *new std::set<std::string>;
  return names.insert(name).first->c_str();
}

order::Touches touches_of(const Tensors& reads, order::Use reading, const Tensors& writes) {
  order::Touches touches;
  for (const Tensor& tensor : writes) touches.add(tensor.unsafeGetTensorImpl(), order::Use::write);
  for (const Tensor& tensor : reads) touches.add(tensor.unsafeGetTensorImpl(), reading);
  return touches;
}

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device); }

void record_on(c10::Stream stream, const Tensors& tensors) {
  for (const Tensor& tensor : tensors)
    c10::impl::VirtualGuardImpl(c10::kCUDA).recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

class Work final : public c10d::Work {
 public:
  // For a call inside a batch, whose end has the real work.
  Work() = default;

  Work(c10::Stream stream, const char* title, const Tensors& inputs, Tensors outputs, Tensors kept, bool blocks_host)
      : c10d::Work(-1, c10d::OpType::UNKNOWN, title, inputs),
        stream_(stream),
        end_(order::new_event(), order::delete_event),
        outputs_(std::move(outputs)),
        kept_(std::move(kept)),
        blocks_host_(blocks_host),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()})) {
    order::record_event(end_.get(), stream);
    // As NCCL's, the future is complete at once, and makes the streams of those who use it wait.
    c10::StreamGuard on(stream);
    future_->markCompleted(outputs_);
    finish();
  }

  // With no wait, torch's watchdog keeps the tensors until the call is complete.
  ~Work() override { record_on(stream_, kept_); }

  bool isCompleted() override { return order::query_event(end_.get()); }
  Tensors result() override { return outputs_; }
  intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_ ? future_ : c10d::Work::getFuture(); }
  float getDuration() const override { return 0; }
  void blockCurrentStream() OVERRIDE_SINCE_2_13 { order::wait_event(end_.get(), current_stream(stream_.device())); }

  // No watchdog is there to complete it later, so the host waits for the result.
  intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    auto result = c10d::WorkResult::SUCCESS;
    try {
      order::synchronize_event(end_.get());
    } catch (const std::exception&) {
      result = c10d::WorkResult::COMM_ERROR;
    }
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
    future->markCompleted(int64_t(result));
    return future;
  }

  void synchronize() override {
    blockCurrentStream();
    std::unique_lock lock(mutex_);
    Tensors released = std::exchange(kept_, {});
    lock.unlock();
    c10d::Work::synchronize();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (blocks_host_ || timeout != kNoTimeout) order::synchronize_event(end_.get(), timeout.count() / 1000.0);
    return true;
  }

 private:
  c10::Stream stream_{c10::Stream::DEFAULT, c10::kCUDA};
  std::shared_ptr<order::Event> end_;
  Tensors outputs_, kept_;
  bool blocks_host_ = false;
  intrusive_ptr<c10::ivalue::Future> future_;
};

// Puts a call on its stream, or in the graph that is being captured there. `submit` gives it to the queue, each time
// that it is to run. NCCL keeps the calls of one communicator in order, whatever their streams, which is done here by
// way of the communicator's own.
WorkPtr issue(py::object submit, const std::string& title, int device, int64_t communicator, bool on_current_stream,
              bool blocks_host, bool keeps, const Tensors& reads, const Tensors& writes, Tensors results) {
  const char* name = for_ever(title);
  c10::Stream own(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), communicator);
  c10::Stream current = current_stream(own.device());
  c10::Stream stream = on_current_stream ? current : own;
  order::Touches touches = touches_of(reads, order::Use::move, writes);
  order::Replay run = [=, submit = shared(std::move(submit))](c10::Stream stream, const order::Site& site) {
    InPython python;
    (*submit)(py::cpp_function([&](int64_t call) {
      order::wait_stream(stream, own);
      order::Calls earlier = order::queue_call(call, stream, name, site, touches);
      order::wait_stream(own, stream);
      order::expect_from_peers(touches);
      return earlier;
    }));
  };
  bool observed = order::set_observed(true);
  auto restore = c10::make_scope_exit([&] { order::set_observed(observed); });
  order::wait_stream(stream, current);
  if (!order::record(stream, name, touches, run)) run(stream, order::current_site());
  Tensors kept;
  if (!on_current_stream) {
    for (const Tensors* tensors : {&reads, &writes}) kept.insert(kept.end(), tensors->begin(), tensors->end());
  }
  if (!keeps) record_on(own, std::exchange(kept, {}));
  return c10::make_intrusive<Work>(stream, name, reads.empty() ? writes : reads, std::move(results), std::move(kept),
                                   blocks_host);
}

// A kernel that is not one of torch's. kernels.py says what `run` gets and returns.
void launch(const std::string& name, int device, py::object run, const Tensors& reads, const Tensors& writes,
            bool traced) {
  order::Task task{for_ever(name), touches_of(reads, order::Use::read, writes)};
  Tensors views;
  for (const Tensors* tensors : {&reads, &writes}) {
    for (const Tensor& tensor : *tensors) views.push_back(kept_view(tensor));
  }
  auto call = [run = shared(std::move(run)), views] {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset | c10::python_ks);
    return (*run)(*py::cast(views));
  };
  if (traced) {
    task.trace = [call] {
      InPython python;
      auto [reads, writes] = call().cast<std::pair<Tensors, Tensors>>();
      return touches_of(reads, order::Use::move, writes);
    };
  } else {
    task.prepare = [call] {
      return [call] {
        InPython python;
        call();
      };
    };
  }
  order::launch(current_stream(c10::Device(c10::kCUDA, device)), std::move(task));
}

struct Backend final : c10d::Backend {
  py::object group;

  Backend(int rank, int size, py::object group) : c10d::Backend(rank, size), group(std::move(group)) {}

  ~Backend() override {
    if (!Py_IsInitialized()) {
      group.release();
      return;
    }
    py::gil_scoped_acquire gil;
    group = py::object();
  }

  template <class Result = WorkPtr, class... Arguments>
  Result ask(const char* method, const Arguments&... arguments) {
    InPython python;
    py::object result = group.attr(method)(*py::make_tuple<py::return_value_policy::copy>(arguments...));
    if constexpr (!std::is_void_v<Result>) return result.is_none() ? Result() : result.cast<Result>();
  }

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const OVERRIDE_SINCE_2_13 { return true; }
  void setSequenceNumberForGroup() override {}
  void enableCollectivesTiming() override {}
  uint64_t getSequenceNumberForGroup() override { return ask<uint64_t>("sequence_number"); }
  intrusive_ptr<Options> getBackendOptions() OVERRIDE_SINCE_2_13 { return ask<intrusive_ptr<Options>>("get_options"); }
  void setTimeout(std::chrono::milliseconds timeout) OVERRIDE_SINCE_2_13 {
    ask<void>("set_timeout", timeout.count() / 1000.0);
  }
  void eagerConnectSingleDevice(at::Device device) override { ask<void>("bind", int{device.index()}); }
  void startCoalescing() override { ask<void>("start_batch"); }
  WorkPtr endCoalescing() override { return ask("end_batch"); }
  void waitForPendingWorks() override { ask<void>("drain"); }
  void shutdown() OVERRIDE_SINCE_2_13 { ask<void>("shutdown"); }
  void abort() OVERRIDE_SINCE_2_13 { ask<void>("abort"); }

  intrusive_ptr<c10d::Backend> split(const intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                                     const intrusive_ptr<Options>& options) OVERRIDE_SINCE_2_13 {
    return ask<intrusive_ptr<c10d::Backend>>("split", store, ranks, options);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return ask("collective", "broadcast", options, tensors);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return ask("collective", "all_reduce", options, tensors);
  }
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return ask("collective", "all_reduce_sparse", options, tensors);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return ask("collective", "allreduce_coalesced", options, tensors);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return ask("collective", "reduce", options, tensors);
  }
  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return ask("collective", "all_gather", options, outputs, inputs);
  }
  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    return ask("collective", "_all_gather_base", options, Tensors{output}, Tensors{input});
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return ask("collective", "all_gather_into_tensor_coalesced", options, outputs, inputs);
  }
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return ask("collective", "gather", options, outputs, inputs);
  }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  WorkPtr gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& options) override {
    return ask("collective", "gather_single", options, Tensors{output}, Tensors{input});
  }
#endif
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    return ask("collective", "scatter", options, outputs, inputs);
  }
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override {
    return ask("collective", "reduce_scatter", options, outputs, inputs);
  }
  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    return ask("collective", "_reduce_scatter_base", options, Tensors{output}, Tensors{input});
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return ask("collective", "reduce_scatter_tensor_coalesced", options, outputs, inputs);
  }
  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) override {
    return ask("collective", "all_to_all_single", options, output, input, output_splits, input_splits);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return ask("collective", "all_to_all", options, outputs, inputs);
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override { return ask("barrier", options); }
  WorkPtr send(Tensors& tensors, int peer, int /* tag */) override { return ask("message", "send", tensors, peer); }
  WorkPtr recv(Tensors& tensors, int peer, int /* tag */) override { return ask("message", "recv", tensors, peer); }

  WorkPtr recvAnysource(Tensors&, int) override {
    C10_THROW_ERROR(NotImplementedError, "ProcessGroupNCCL does not support recvAnysource");
  }
  WorkPtr allgather_coalesced(Lists&, Tensors&, const c10d::AllgatherOptions&) override {
    C10_THROW_ERROR(NotImplementedError, "ProcessGroupNCCL does not support allgather_coalesced");
  }
};

void watch(py::object race, py::object queue, py::object classify) {
  on_race = race.release();
  call_queue = queue.release();
  set_eval_frame = py::object(py::module_::import("torch._C._dynamo.eval_frame").attr("set_eval_frame")).release();
  order::classify_files(py::cpp_function([classify](py::object file) {
                          InPython python;
                          return classify(file);
                        }).release().ptr());
  order::python = {report, wait, end_soon, submit};
}

}  // namespace
}  // namespace everyrank

PYBIND11_MODULE(_order, module) {
  using namespace everyrank;
  module.def("watch", watch);
  module.def("forget", order::forget);
  module.def("set_observed", order::set_observed);
  module.def("issue", issue);
  module.def("launch", launch);
  module.def("replay", [](uintptr_t graph) {
    py::gil_scoped_release free;
    order::replay(*reinterpret_cast<order::Graph*>(graph));
  });
  module.def("host_reads", [](const Tensor& tensor) {
    bool plain = tensor.is_cpu() && tensor.has_storage() && !tensor.key_set().has_any(order::kWrappers);
    if (plain) order::host_touches(touches_of({tensor}, order::Use::read, {}));
  });
  module.def("finish_call", order::finish_call);
  module.def("fail_call", order::fail_call);
  module.def("batched_work", []() -> WorkPtr { return c10::make_intrusive<Work>(); });
  py::class_<Backend, c10d::Backend, intrusive_ptr<Backend>>(module, "ProcessGroupNCCL")
      .def(py::init([](int rank, int size, py::object group) {
        return c10::make_intrusive<Backend>(rank, size, std::move(group));
      }))
      .def_readonly("_group", &Backend::group);
}
