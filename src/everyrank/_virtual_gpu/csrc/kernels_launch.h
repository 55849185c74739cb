// Part of kernels.cpp: one launch of an operator. Its outputs are made apart from their computation, unless that can be
// done at once: then its arguments are viewed as CPU tensors, and the CPU kernel's results become the device's.
#pragma once

#include <ATen/Context.h>

#include <cstring>

#include "hollow.h"
#include "kernels_accesses.h"

namespace everyrank {

using c10::OperatorHandle;
using c10::Stack;

inline IValue* arguments_of(const OperatorHandle& op, Stack* stack) {
  return stack->data() + stack->size() - op.schema().arguments().size();
}

inline IValue* results_of(const OperatorHandle& op, Stack* stack) {
  return stack->data() + stack->size() - op.schema().returns().size();
}

inline void run_cpu_kernel(const OperatorHandle& op, Stack* stack, DispatchKey key = DispatchKey::CPU) {
  Plain plain;
  op.redispatchBoxed(DispatchKeySet(key), stack);
}

// The dtype of all its tensors, if that has 16 bits. Most CPUs have no such arithmetic, and a card adds in 32 too.
inline std::optional<c10::ScalarType> dtype_to_widen(const Rules& rules, const IValue* arguments) {
  std::optional<c10::ScalarType> first;
  bool mixed = false;
  for (size_t i = 0; i < rules.count; i++) {
    visit_tensors(arguments[i], [&](const Tensor& tensor) {
      if (!first) first = tensor.scalar_type();
      mixed |= tensor.scalar_type() != *first;
    });
  }
  return !mixed && (first == c10::kHalf || first == c10::kBFloat16) ? first : std::nullopt;
}

// With views on the stack, which it replaces with the results.
inline void compute(const OperatorHandle& op, const Rules& rules, Stack* stack, DispatchKey key) {
  Plain plain;
  if (key != DispatchKey::SparseCPU && rules.cuda.compute(stack)) return;
  IValue* arguments = arguments_of(op, stack);
  auto narrow = rules.faster_wide && key == DispatchKey::CPU ? dtype_to_widen(rules, arguments) : std::nullopt;
  if (!narrow) return run_cpu_kernel(op, stack, key);
  Tensor written;
  for (size_t i = 0; i < rules.count; i++) {
    change_tensors(arguments[i], [&](const Tensor& tensor) {
      if (rules.written.has(i)) written = tensor;
      return tensor.to(c10::kFloat);
    });
  }
  run_cpu_kernel(op, stack);
  for (IValue* result = results_of(op, stack); result != stack->data() + stack->size(); ++result) {
    change_tensors(*result, [&](const Tensor& wide) {
      if (written.defined() && written.sizes() != wide.sizes()) written.resize_(wide.sizes());
      return written.defined() ? written.copy_(wide) : wide.to(*narrow);
    });
  }
}

// A graph draws from where the generator is at each replay, and then moves it on as far as its capture did.
inline std::function<at::Generator()> captured_draw(at::Generator source, c10::Stream stream, uint64_t step) {
  struct Offsets {
    uint64_t captured, used = 0, replayed = 0;
  };
  static auto& in_capture = *new std::map<c10::GeneratorImpl*, std::shared_ptr<Offsets>>;
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  auto [entry, added] = in_capture.try_emplace(source.unsafeGetGeneratorImpl(), new Offsets{source.get_offset()});
  std::shared_ptr<Offsets> offsets = entry->second;
  lock.unlock();
  if (added) {
    order::at_end_of_capture(stream, [=]() mutable {
      offsets->used = source.get_offset() - offsets->captured;
      source.set_offset(offsets->captured);
      std::lock_guard lock(mutex);
      in_capture.erase(source.unsafeGetGeneratorImpl());
    });
    order::record(stream, "a generator", {}, [=](c10::Stream, const order::Site&) mutable {
      source.set_offset((offsets->replayed = source.get_offset()) + offsets->used);
    });
  }
  uint64_t offset = source.get_offset() - offsets->captured;
  draw_from(source, step);
  return [=] {
    at::Generator twin = source.clone();
    twin.set_offset(offsets->replayed + offset);
    return draw_from(twin, step);
  };
}

// The stack has the device's tensors before, and the device's results after.
class Launch {
 public:
  Launch(const OperatorHandle& op, const Rules& rules, Stack* stack, c10::Stream stream)
      : op_(op), rules_(rules), stack_(stack), stream_(stream) {
    if (rules.generator < 0) return;
    const IValue& given = arguments_of(op, stack)[rules.generator];
    generator_ = given.isGenerator() && given.toGenerator().defined()
                     ? given.toGenerator()
                     : at::globalContext().defaultGenerator(stream.device());
    step_ = rules.offsets_used(arguments_of(op, stack));
  }

  void run_now(order::Touches touches, DispatchKey key) {
    Call call(stream_.device(), rules_.name, View::shared);
    IValue* arguments = view_arguments(call, stack_);
    if (generator_.defined()) arguments[rules_.generator] = draw_from(generator_, step_);
    order::wait_for(touches);
    order::Kernel kernel(stream_, rules_.name);
    {
      Plain plain;
      narrow(rules_, arguments, touches);
    }
    kernel.touch(touches);
    compute(op_, rules_, stack_, key);
    take_results(call, stack_);
    touches.clear();
    for (const auto* tensors : {&call.made, &call.resized}) {
      for (const Tensor& tensor : *tensors) touches.add(tensor.unsafeGetTensorImpl(), order::Use::write);
    }
    if (!touches.empty()) kernel.touch(touches);
  }

  // Makes the outputs, and leaves it to the order of streams when they are computed. If it is skipped they never are.
  void defer(bool skipped) {
    Stack given(arguments_of(op_, stack_), stack_->data() + stack_->size());
    Stack results;
    auto made = make_outputs(given, results, skipped);
    order::Task task{rules_.name, touches_of(rules_, given.data())};
    bool captured = order::capture_pool(stream_);
    // For each tensor among the results, where its values go, if it is new.
    std::vector<Tensor> targets;
    for (const IValue& value : results) {
      visit_tensors(value, [&](const Tensor& result) {
        bool is_new = std::any_of(made.begin(), made.end(), [&](const Tensor& one) { return one.is_alias_of(result); });
        is_new &= !result._is_zerotensor();
        targets.push_back(is_new ? view_of(result, View::kept) : Tensor());
        if (is_new) task.touches.add(result.unsafeGetTensorImpl(), order::Use::write);
        if (is_new && captured && !hollow::is_on())
          order::mark_unwritten(result.storage().mutable_data(), result.storage().nbytes());
      });
    }
    Call kept(stream_.device(), rules_.name, View::kept);
    view_arguments(kept, &given);

    std::function<at::Generator()> draw;
    if (generator_.defined()) {
      draw = [source = generator_, step = step_] { return draw_from(source, step); };
      if (captured) draw = captured_draw(generator_, stream_, step_);
    }
    task.narrow = [rules = &rules_, given, skipped](order::Touches& touches) {
      Plain plain;
      if (!skipped) narrow(*rules, given.data(), touches);
    };
    task.prepare = [=, op = op_, rules = &rules_, grad_mode = c10::GradMode::is_enabled()]() -> std::function<void()> {
      Stack stack = given;
      if (draw) stack[rules->generator] = draw();
      return [=]() mutable {
        Plain plain;
        // Some kernels make what the backward pass needs only in this mode.
        c10::AutoGradMode as_at_launch(grad_mode);
        if (skipped) return;
        compute(op, *rules, &stack, DispatchKey::CPU);
        deliver(stack, targets);
      };
    };
    order::launch(stream_, std::move(task));
    torch::jit::drop(stack_, rules_.count);
    stack_->insert(stack_->end(), results.begin(), results.end());
  }

 private:
  IValue* view_arguments(Call& call, Stack* stack, Device device = c10::kCPU) const {
    IValue* arguments = arguments_of(op_, stack);
    for (size_t i = 0; i < rules_.count; i++) {
      if (arguments[i].isDevice()) arguments[i] = device;
      change_tensors(arguments[i], [&](const Tensor& tensor) { return call.to_host(tensor, rules_.written.has(i)); });
    }
    return arguments;
  }

  void take_results(Call& call, Stack* stack) const {
    call.follow_changed_arguments();
    for (IValue* result = results_of(op_, stack); result != stack->data() + stack->size(); ++result)
      change_tensors(*result, [&](const Tensor& tensor) { return call.to_device(tensor); });
  }

  // The CPU's kernel, on zeros, gives the very layouts and errors that it would give now, so nothing depends on whether
  // a kernel was queued. The meta kernel is for those that are skipped, or that refuse zeros.
  c10::SmallVector<Tensor, 4> make_outputs(const Stack& given, Stack& results, bool skipped) const {
    if (skipped && !rules_.makes_outputs) {
      results.assign(op_.schema().returns().size(), given[0]);
      return {};
    }
    std::exception_ptr refusal;
    for (bool meta : {skipped, !skipped}) {
      Call call(stream_.device(), rules_.name, meta ? View::meta : View::zeros);
      results = given;
      IValue* arguments = view_arguments(call, &results, meta ? c10::kMeta : c10::kCPU);
      if (generator_.defined()) {
        IValue scratch = draw_from(generator_, 0);
        arguments[rules_.generator] = meta ? IValue() : scratch;
      }
      try {
        auto run = [&] { compute(op_, rules_, &results, meta ? DispatchKey::Meta : DispatchKey::CPU); };
        meta ? hollow::infer(op_, results, run) : run();
      } catch (const std::exception&) {
        if (!refusal) refusal = std::current_exception();
        continue;
      }
      take_results(call, &results);
      return call.made;
    }
    std::rethrow_exception(refusal);
  }

  static void deliver(const Stack& results, const std::vector<Tensor>& targets) {
    size_t at = 0;
    for (const IValue& value : results) {
      visit_tensors(value, [&](const Tensor& result) {
        const Tensor& target = targets.at(at++);
        if (!target.defined()) return;
        TORCH_CHECK(target.sizes() == result.sizes(), "the shape of its result depends on values, so a virtual GPU can "
                    "neither queue it nor record it.");
        TORCH_INTERNAL_ASSERT(target.dtype() == result.dtype());
        bool alike = target.strides() == result.strides() && target.storage_offset() == result.storage_offset() &&
                     target.storage().nbytes() == result.storage().nbytes();
        if (!alike) target.copy_(result);
        else if (target.numel())
          std::memcpy(target.storage().mutable_data(), result.storage().data(), target.storage().nbytes());
      });
    }
  }

  const OperatorHandle& op_;
  const Rules& rules_;
  Stack* stack_;
  c10::Stream stream_;
  at::Generator generator_;
  uint64_t step_ = 0;
};

}  // namespace everyrank
