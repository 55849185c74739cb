// Part of kernels.cpp: where CUDA's kernel takes or gives something else than the CPU's. cuda_rules/ knows, and is
// asked once for each operator and dtype. Everything here may take the GIL.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "caching_allocator.h"
#include "kernels_call.h"

namespace everyrank {

class CudaRules {
 public:
  explicit CudaRules(const c10::OperatorHandle& op)
      : op_(op.operator_name()), by_dtype_(size_t(c10::ScalarType::NumOptions)),
        by_argument_(op.schema().arguments().size()) {}

  // Whether this argument may be a tensor of no dimensions on the host.
  bool takes_host_number(size_t at) const { return ask(by_argument_[at], "takes_host_number", at); }

  // At the launch, with the device's tensors: raises what CUDA raises, and gives cuBLAS its workspace.
  void admit(const IValue* arguments, c10::Stream stream) const {
    int64_t traits = traits_for(arguments);
    if (traits & checked) {
      c10::Stack stack(arguments, arguments + by_argument_.size());
      call_python(twin("check"), &stack);
    }
    if (traits & uses_blas) cache::keep_blas_workspace(stream);
  }

  // With views on the stack: computes and returns true, or leaves that to the CPU's kernel.
  bool compute(c10::Stack* stack) const {
    if (!(traits_for(stack->data() + stack->size() - by_argument_.size()) & computed)) return false;
    call_python(twin("compute"), stack);
    return true;
  }

 private:
  // As in cuda_rules/twins.py.
  enum Trait { checked = 1, computed = 2, uses_blas = 4 };

  struct Answer {
    std::atomic<int64_t> value = -1;
  };

  static void call_python(const std::string& name, c10::Stack* stack) {
    Plain plain;
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("virtual_gpu::" + name).c_str(), "");
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  // Two threads may both ask, which is harmless, where a lock that is held with the GIL would not be.
  int64_t ask(Answer& answer, const char* question, int64_t detail) const {
    if (answer.value < 0) {
      c10::Stack stack{op_.name, op_.overload_name, detail};
      call_python(question, &stack);
      answer.value = stack.back().toInt();
    }
    return answer.value;
  }

  // Rules go by the first tensor's dtype.
  int64_t traits_for(const IValue* arguments) const {
    std::optional<c10::ScalarType> first;
    for (size_t i = 0; i < by_argument_.size() && !first; i++) {
      visit_tensors(arguments[i], [&](const Tensor& tensor) {
        if (!first && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) first = tensor.scalar_type();
      });
    }
    auto dtype = int64_t(first.value_or(c10::kFloat));
    return ask(by_dtype_[dtype], "traits", dtype);
  }

  std::string twin(const char* kind) const {
    return std::string(kind) + '_' + op_.name.substr(op_.name.find("::") + 2) + '_' + op_.overload_name;
  }

  c10::OperatorName op_;
  mutable std::vector<Answer> by_dtype_, by_argument_;
};

}  // namespace everyrank
