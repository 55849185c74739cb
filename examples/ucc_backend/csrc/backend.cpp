// A c10d backend over UCC. torch reaches it through its dispatcher, as it does the built-in ones.
#include <c10/core/thread_pool.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "team.hpp"
#include "work.hpp"

namespace everyrank_ucc {
namespace {

using c10d::OpType;
using std::chrono::milliseconds;
using Handle = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;

constexpr int kTags = 1 << 15;

Exchange over_store(c10::intrusive_ptr<c10d::Store> store, int rank, int size) {
  return [=, round = 0](const Bytes& mine) mutable {
    const auto key = [&](int owner) { return c10::str("ucc/", round, "/", owner); };
    store->set(key(rank), mine);
    Bytes all;
    for (int peer = 0; peer < size; ++peer) {
      const Bytes theirs = store->get(key(peer));
      TORCH_CHECK(theirs.size() == mine.size(), "Rank ", peer, " has another version of UCC");
      all.insert(all.end(), theirs.begin(), theirs.end());
    }
    ++round;
    return all;
  };
}

template <typename T>
T& only(std::vector<T>& items) {
  TORCH_CHECK(items.size() == 1, "UCC does not support ", items.size(), " tensors for each rank in one call");
  return items[0];
}

void expect_elements(int64_t found, int64_t expected, const char* what) {
  TORCH_CHECK(found == expected, "The ", what, " has ", found, " elements, but must have ", expected);
}

class Backend : public c10d::Backend {
 public:
  Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, milliseconds timeout)
      : c10d::Backend(rank, size), timeout_(timeout), team_(rank, size, over_store(store, rank, size), timeout) {
    init();
  }

  ~Backend() override {
    shutdown();
    // A callback may drop the last reference to us, and its thread cannot join itself.
    if (callbacks_->inThreadPool()) (void)callbacks_.release();
    without_gil([&] { callbacks_.reset(); });
  }

  // Not marked `override`, because torch 2.6 has no such method and leaves this to the destructor.
  void shutdown() {
    without_gil([&] {
      team_.close();
      if (!callbacks_->inThreadPool()) callbacks_->waitWorkComplete();
    });
  }

  const std::string getBackendName() const override { return "ucc"; }

  Handle barrier(const c10d::BarrierOptions& opts) override {
    Plan plan;
    plan.add(UCC_COLL_TYPE_BARRIER);
    return start(OpType::BARRIER, plan, opts.timeout);
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    Plan plan;
    const bool root = checked_rank(opts.rootRank) == rank_;
    Buffer& data = root ? plan.read({only(tensors)}) : plan.write({only(tensors)});
    auto& args = plan.add(UCC_COLL_TYPE_BCAST);
    args.src.info = data.whole();
    args.root = opts.rootRank;
    plan.results = tensors;
    return start(OpType::BROADCAST, plan, opts.timeout);
  }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return reduce_everywhere(OpType::ALLREDUCE, {only(tensors)}, opts);
  }

  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override {
    return reduce_everywhere(OpType::ALLREDUCE_COALESCED, tensors, opts);
  }

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    Plan plan(opts.reduceOp);
    const bool root = checked_rank(opts.rootRank) == rank_;
    Buffer& data = root ? plan.update({only(tensors)}) : plan.read({only(tensors)});
    auto& args = plan.add(UCC_COLL_TYPE_REDUCE);
    args.src.info = args.dst.info = data.whole();
    args.root = opts.rootRank;
    if (root) args.flags |= UCC_COLL_ARGS_FLAG_IN_PLACE;
    plan.results = tensors;
    return start(OpType::REDUCE, plan, opts.timeout);
  }

  Handle allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    Plan plan;
    add_allgather(plan, only(outputs), only(inputs));
    return start(OpType::ALLGATHER, plan, opts.timeout);
  }

  // `outputs[rank][i]` receives that rank's `inputs[i]`.
  Handle allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    Plan plan;
    for (const auto& list : outputs) expect_elements(list.size(), inputs.size(), "output list");
    for (size_t i = 0; i < inputs.size(); ++i) {
      Tensors column;
      for (const auto& list : outputs) column.push_back(list[i]);
      add_allgather(plan, column, inputs[i]);
    }
    plan.results.clear();
    for (const auto& list : outputs) plan.results.insert(plan.results.end(), list.begin(), list.end());
    return start(OpType::ALLGATHER_COALESCED, plan, opts.timeout);
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) override {
    Plan plan;
    add_whole(plan, UCC_COLL_TYPE_ALLGATHER, {output}, {input});
    return start(OpType::_ALLGATHER_BASE, plan, opts.timeout);
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& opts) override {
    Plan plan;
    add_whole(plan, UCC_COLL_TYPE_ALLGATHER, outputs, inputs);
    return start(OpType::COALESCED, plan, opts.timeout);
  }

  Handle gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    Plan plan;
    const bool root = checked_rank(opts.rootRank) == rank_;
    Buffer* all = root ? &plan.write(each_like(only(outputs), only(inputs))) : nullptr;
    Buffer& mine = root ? plan.read_apart({only(inputs)}, *all) : plan.read({only(inputs)});
    auto& args = plan.add(UCC_COLL_TYPE_GATHER);
    args.src.info = mine.whole();
    if (root) args.dst.info = all->whole();
    args.root = opts.rootRank;
    return start(OpType::GATHER, plan, opts.timeout);
  }

  Handle scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    Plan plan;
    const bool root = checked_rank(opts.rootRank) == rank_;
    Buffer& mine = plan.write({only(outputs)});
    auto& args = plan.add(UCC_COLL_TYPE_SCATTERV);  // UCC has no plain scatter on the CPU.
    args.dst.info = mine.whole();
    if (root) args.src.info_v = plan.read_apart(each_like(only(inputs), only(outputs)), mine).pieces();
    args.root = opts.rootRank;
    return start(OpType::SCATTER, plan, opts.timeout);
  }

  Handle reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& opts) override {
    Plan plan(opts.reduceOp);
    Buffer& mine = plan.write({only(outputs)});
    Buffer& all = plan.read_apart(one_each(only(inputs)), mine);
    expect_elements(outputs[0].numel(), all.parts[rank_].numel(), "output");
    auto& args = plan.add(all.even() ? UCC_COLL_TYPE_REDUCE_SCATTER : UCC_COLL_TYPE_REDUCE_SCATTERV);
    args.src.info = all.whole();
    if (all.even()) {
      args.dst.info = mine.whole();
    } else {
      args.dst.info_v = all.pieces();
      args.dst.info_v.buffer = mine.flat.data_ptr();
    }
    return start(OpType::REDUCE_SCATTER, plan, opts.timeout);
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& opts) override {
    Plan plan(opts.reduceOp);
    add_whole(plan, UCC_COLL_TYPE_REDUCE_SCATTER, {output}, {input});
    return start(OpType::_REDUCE_SCATTER_BASE, plan, opts.timeout);
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& opts) override {
    Plan plan(opts.reduceOp);
    add_whole(plan, UCC_COLL_TYPE_REDUCE_SCATTER, outputs, inputs);
    return start(OpType::COALESCED, plan, opts.timeout);
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& opts) override {
    Plan plan;
    Buffer& received = plan.write({output});
    Buffer& sent = plan.read_apart({input}, received);
    received.cut(split_rows(output, output_splits));
    sent.cut(split_rows(input, input_splits));
    add_alltoall(plan, received, sent, /*even=*/output_splits.empty() && input_splits.empty());
    return start(OpType::ALLTOALL_BASE, plan, opts.timeout);
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    Plan plan;
    Buffer& received = plan.write(one_each(outputs));
    // Equal sizes here say nothing of the other ranks' lists.
    add_alltoall(plan, received, plan.read_apart(one_each(inputs), received), /*even=*/false);
    return start(OpType::ALLTOALL, plan, opts.timeout);
  }

  Handle send(Tensors& tensors, int to, int tag) override {
    Plan plan;
    add_message(plan, plan.read({only(tensors)}), rank_, checked_rank(to), tag);
    return start(OpType::SEND, plan, c10d::kUnsetTimeout);
  }

  Handle recv(Tensors& tensors, int from, int tag) override {
    Plan plan;
    add_message(plan, plan.write({only(tensors)}), checked_rank(from), rank_, tag);
    return start(OpType::RECV, plan, c10d::kUnsetTimeout);
  }

 private:
  // The threads that we wait for may need the GIL, to run a callback or to free a tensor.
  template <typename Action>
  static void without_gil(Action action) {
    std::optional<pybind11::gil_scoped_release> released;
    if (Py_IsInitialized() && PyGILState_Check()) released.emplace();
    action();
  }

  Handle start(OpType type, Plan& plan, milliseconds timeout) {
    auto work = c10::make_intrusive<Work>(rank_, type, std::move(plan));
    // The reference moves on, so that the team's thread is never the one to free a tensor.
    team_.start(work->plan().collectives, timeout == c10d::kUnsetTimeout ? timeout_ : timeout,
                [pool = callbacks_.get(), work](std::exception_ptr error) mutable {
                  pool->run([work = std::move(work), error]() mutable {
                    std::exchange(work, {})->complete(error);
                  });
                });
    return work;
  }

  int checked_rank(int64_t rank) const {
    TORCH_CHECK(0 <= rank && rank < size_, "Invalid rank ", rank, " in a group of ", size_);
    return rank;
  }

  const Tensors& one_each(const Tensors& list) const {
    expect_elements(list.size(), size_, "list of tensors");
    return list;
  }

  const Tensors& each_like(const Tensors& list, const at::Tensor& mine) const {
    for (const auto& tensor : list) expect_elements(tensor.numel(), mine.numel(), "tensor in the list");
    return one_each(list);
  }

  std::vector<int64_t> split_rows(const at::Tensor& tensor, std::vector<int64_t> rows) const {
    TORCH_CHECK(tensor.dim() > 0, "A scalar cannot be split between ranks");
    c10d::checkSplitSizes(rows, tensor, size_);
    if (rows.empty()) rows.assign(size_, tensor.size(0) / size_);
    for (auto& count : rows) {
      TORCH_CHECK(count >= 0, "Invalid split size ", count);
      count *= c10::multiply_integers(tensor.sizes().slice(1));
    }
    return rows;
  }

  Handle reduce_everywhere(OpType type, const Tensors& tensors, const c10d::AllreduceOptions& opts) {
    Plan plan(opts.reduceOp);
    Buffer& data = plan.update(tensors);
    auto& args = plan.add(UCC_COLL_TYPE_ALLREDUCE);
    args.src.info = args.dst.info = data.whole();
    args.flags |= UCC_COLL_ARGS_FLAG_IN_PLACE;
    return start(type, plan, opts.timeout);
  }

  void add_allgather(Plan& plan, const Tensors& outputs, const at::Tensor& input) const {
    Buffer& all = plan.write(one_each(outputs));
    Buffer& mine = plan.read_apart({input}, all);
    expect_elements(outputs[rank_].numel(), input.numel(), "output for this rank");
    auto& args = plan.add(all.even() ? UCC_COLL_TYPE_ALLGATHER : UCC_COLL_TYPE_ALLGATHERV);
    args.src.info = mine.whole();
    if (all.even()) {
      args.dst.info = all.whole();
    } else {
      args.dst.info_v = all.pieces();
    }
  }

  // An allgather or a reduce-scatter from each input to its output.
  void add_whole(Plan& plan, ucc_coll_type_t type, const Tensors& outputs, const Tensors& inputs) const {
    expect_elements(outputs.size(), inputs.size(), "list of outputs");
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (type == UCC_COLL_TYPE_ALLGATHER) {
        expect_elements(outputs[i].numel(), inputs[i].numel() * size_, "output");
      } else {
        expect_elements(inputs[i].numel(), outputs[i].numel() * size_, "input");
      }
      Buffer& output = plan.write({outputs[i]});
      Buffer& input = plan.read_apart({inputs[i]}, output);
      auto& args = plan.add(type);
      args.src.info = input.whole();
      args.dst.info = output.whole();
    }
  }

  void add_alltoall(Plan& plan, Buffer& received, Buffer& sent, bool even) const {
    TORCH_CHECK(received.counts[rank_] == sent.counts[rank_],
                "This rank sends itself another number of elements than it receives from itself");
    auto& args = plan.add(even ? UCC_COLL_TYPE_ALLTOALL : UCC_COLL_TYPE_ALLTOALLV);
    if (even) {
      args.src.info = sent.whole();
      args.dst.info = received.whole();
    } else {
      args.src.info_v = sent.pieces();
      args.dst.info_v = received.pieces();
    }
  }

  // UCC's form of send and receive is a broadcast within a set of two ranks.
  void add_message(Plan& plan, const Buffer& data, int from, int to, int tag) const {
    TORCH_CHECK(from != to, "UCC does not support a message from a rank to itself");
    TORCH_CHECK(0 <= tag && tag < kTags, "UCC does not support tag ", tag, ": use 0 to ", kTags - 1);
    auto& args = plan.add(UCC_COLL_TYPE_BCAST);
    args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
    args.src.info = data.whole();
    args.root = from;
    args.tag = tag;
    args.active_set = {static_cast<uint64_t>(from), to - from, 2};
  }

  const milliseconds timeout_;
  // More than one, so that a future's callback can wait for another operation.
  std::unique_ptr<c10::ThreadPool> callbacks_ = std::make_unique<c10::ThreadPool>(4);
  Team team_;
};

}  // namespace
}  // namespace everyrank_ucc

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("version", ucc_get_version_string);
  module.def(
      "create",
      [](c10::intrusive_ptr<c10d::Store> store, int rank, int size,
         std::chrono::milliseconds timeout) -> c10::intrusive_ptr<c10d::Backend> {
        return c10::make_intrusive<everyrank_ucc::Backend>(std::move(store), rank, size, timeout);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}
