// The handle that torch gets for an operation in flight.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "plan.hpp"

namespace everyrank_ucc {

class Work : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, Plan plan)
      : c10d::Work(rank, type),
        plan_(std::move(plan)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {}

  const Plan& plan() const { return plan_; }

  Tensors result() override {
    TORCH_CHECK(future_->completed(), "Wait for the work before asking for its result");
    return future_->value().toTensorVector();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  // Runs the future's callbacks, which may take the GIL or wait for other work.
  void complete(std::exception_ptr error) {
    try {
      if (!error) plan_.copy_back();
    } catch (...) {
      error = std::current_exception();
    }
    if (error) {
      future_->setError(error);
    } else {
      future_->markCompleted(c10::IValue(plan_.results));
    }
    finish(error);
  }

 private:
  Plan plan_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace everyrank_ucc
