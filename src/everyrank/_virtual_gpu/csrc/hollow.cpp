// Decides for each kernel, on a virtual GPU and on the CPU, whether it is computed, and follows the values that were not.
// It sits just above the backends, so autograd, autocast and the compiler behave as ever.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include "hollow.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <Python.h>

#include <bit>
#include <cstring>
#include <map>
#include <unordered_map>

#include "kernels_call.h"

namespace everyrank::hollow {
namespace {

using c10::OperatorHandle;
using c10::Stack;
using Tensors = c10::SmallVector<Tensor, 8>;

// As `Values` in hollow.py. A result is no better than the worst of its inputs.
enum Values { computed, mirrored, spread, guessed, absent };

// The most elements of a tensor that is computed. Floats that may be a mask, and those that follow from them, may be more.
struct Limits {
  int64_t floats, host_floats, integers, derived;
} limits;

// The norm of thousands of these is still below any threshold for clipping a gradient, or for skipping its step.
constexpr double kNorm = 0.001;

PyObject* on_read = nullptr;
std::atomic<bool> has_skipped = false;
thread_local bool inside = false, skipping = false;

struct Inside {
  bool was_inside = std::exchange(inside, true), was_skipping;

  explicit Inside(bool skip = false) : was_skipping(std::exchange(skipping, skip)) {}
  ~Inside() { inside = was_inside, skipping = was_skipping; }
};

// The storages whose values were not computed, and the large ones whose values were. A weak reference keeps another
// from getting the same address.
class Marks {
 public:
  Values of(const Tensor& tensor, Values otherwise = computed) {
    std::lock_guard lock(mutex_);
    auto found = marks_.find(tensor.storage().unsafeGetStorageImpl());
    return found == marks_.end() ? otherwise : found->second.second;
  }

  void set(const Tensor& tensor, Values values) {
    std::lock_guard lock(mutex_);
    c10::StorageImpl* key = tensor.storage().unsafeGetStorageImpl();
    if (values == computed && !(tensor.is_cuda() && tensor.numel() > limits.floats)) return void(marks_.erase(key));
    marks_.insert_or_assign(key, std::pair(tensor.storage().getWeakStorageImpl(), values));
    if (marks_.size() < sweep_at_) return;
    std::erase_if(marks_, [](const auto& entry) { return entry.second.first.expired(); });
    sweep_at_ = 2 * marks_.size() + 1024;
  }

  std::mutex mutex_;

 private:
  std::unordered_map<c10::StorageImpl*, std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, Values>> marks_;
  size_t sweep_at_ = 1024;
}& marks = *new Marks;

bool is_float(const Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

bool has_data(const Tensor& tensor) {
  return (tensor.is_cuda() || tensor.is_cpu()) && tensor.has_storage() && tensor.numel() && tensor.storage().data();
}

bool is_whole(const Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

int64_t limit_for(const Tensor& tensor) {
  if (is_float(tensor)) return tensor.is_cuda() ? limits.floats : limits.host_floats;
  // The host's integers are the data set.
  return tensor.is_cuda() ? limits.integers : INT64_MAX;
}

bool is_derived(const Tensor& tensor) {
  return tensor.numel() > limits.floats && tensor.numel() <= limits.derived && marks.of(tensor, absent) < guessed;
}

bool is_large(const Tensor& tensor) {
  if (tensor.numel() > limit_for(tensor)) return !is_derived(tensor);
  return tensor.numel() > limits.floats && marks.of(tensor) == absent;
}

void fill(const Tensor& tensor, bool truth = false, double number = 1) {
  Inside nested;
  c10::InferenceMode normal(false);
  Plain plain;
  view_of(tensor, View::kept).fill_(is_float(tensor) ? number : truth);
}

// False if the value has no such description.
bool describe(const IValue& value, std::vector<int64_t>& key) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    key.insert(key.end(), {-1, int64_t(tensor.scalar_type()), tensor.dim(), tensor.is_meta(),
                           tensor.unsafeGetTensorImpl()->is_wrapped_number()});
    for (auto numbers : {tensor.sizes(), tensor.strides()}) key.insert(key.end(), numbers.begin(), numbers.end());
    return (tensor.is_meta() || !tensor.dim()) && !tensor._is_zerotensor();
  }
  if (value.isList()) {
    key.insert(key.end(), {-2, int64_t(value.toListRef().size())});
    return std::ranges::all_of(value.toListRef(), [&](const IValue& item) { return describe(item, key); });
  }
  if (value.isInt() || value.isBool()) key.insert(key.end(), {-3 - value.isBool(), value.toScalar().toLong()});
  else if (value.isDouble()) key.insert(key.end(), {-5, std::bit_cast<int64_t>(value.toDouble())});
  else if (value.isString()) key.insert(key.end(), {-6, int64_t(std::hash<std::string>()(value.toStringRef()))});
  else if (value.isNone() || value.isTensor()) key.push_back(-7);
  else return false;
  return true;
}

// Row after row takes the next of the `choices`, so each is taken equally often.
void fill_evenly(const Tensor& indices, int64_t dim, int64_t choices) {
  Inside nested;
  c10::InferenceMode normal(false);
  Plain plain;
  Tensor target = view_of(indices, View::kept);
  if (dim >= 0) target = target.movedim(dim, -1);
  int64_t width = dim >= 0 ? target.size(-1) : 1, step = width < choices ? width : 1;
  Tensor pattern = target.new_empty(target.sizes());
  auto* next = static_cast<int64_t*>(pattern.data_ptr());
  for (int64_t row = 0; row < pattern.numel() / width; row++)
    for (int64_t column = 0; column < width; column++) *next++ = (row * step + column) % choices;
  target.copy_(pattern);
}

void tell_of_read(const char* name, Values values, const IValue& answer) {
  if (!order::is_python_thread()) return;
  std::string text = answer.isScalar() || answer.isBool() ? c10::str(answer) : "";
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* result = PyObject_CallFunction(on_read, "sis", name, int(values), text.c_str());
  result ? Py_DECREF(result) : order::raise_soon();
  PyGILState_Release(gil);
}

bool is_among(const std::string& name, std::initializer_list<const char*> names) {
  return std::any_of(names.begin(), names.end(), [&](const char* one) { return name == one; });
}

class Layer final : public c10::OperatorKernel {
 public:
  explicit Layer(const OperatorHandle& op) : name_(op.operator_name().name.substr(op.operator_name().name.find("::") + 2)) {
    const auto& schema = op.schema();
    count_ = schema.arguments().size();
    for (const auto& formal : schema.arguments()) {
      written_.push_back(formal.alias_info() && formal.alias_info()->isWrite());
      unread_.push_back(formal.is_out());
      makes_outputs_ |= formal.is_out();
    }
    for (const auto& result : schema.returns()) makes_outputs_ |= !result.alias_info();
    if (is_among(name_, {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"})) unread_[0] = true;
    indexes_ = name_ == "index";
    // These pass values to the host, as a number or as a shape.
    reveals_ = !indexes_ && name_ != "_ctc_loss" &&
               (op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output));
    broadcasts_ = op.hasTag(at::Tag::pointwise);
    draws_ = op.hasTag(at::Tag::nondeterministic_seeded);
    dim_ = schema.argumentIndexWithName("dim").value_or(-1);
    chooses_ = is_among(name_, {"topk", "sort", "argmax", "argmin", "multinomial"}) ||
               (is_among(name_, {"max", "min"}) && dim_ >= 0);
  }

  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    DispatchKey backend = keys.highestPriorityTypeId();
    if (inside || (backend != DispatchKey::CPU && backend != DispatchKey::CUDA)) return op.redispatchBoxed(keys, stack);
    IValue* arguments = stack->data() + stack->size() - count_;
    if (indexes_ && (is_large(arguments[0].toTensor()) || has_mask(arguments[1], absent))) expand_masks(arguments[1]);
    Tensors reads, writes;
    for (size_t i = 0; i < count_; i++) {
      visit_tensors(arguments[i], [&](const Tensor& tensor) {
        if (!unread_[i] && has_data(tensor)) reads.push_back(tensor);
        if (written_[i] && tensor.has_storage()) writes.push_back(tensor);
      });
    }
    Values values = computed;
    for (const Tensor& tensor : reads) values = std::max(values, marks.of(tensor));
    bool skip = !reveals_ && is_too_much(reads, writes, values < guessed && derives(arguments, reads));
    if (!skip && values == absent) {
      for (const Tensor& tensor : reads) {
        // A mask that decides a shape keeps all, so that memory is not counted too low.
        if (marks.of(tensor) == absent && !(is_float(tensor) && is_large(tensor)))
          fill(tensor, reveals_ && tensor.dim() && tensor.dtype() == c10::kBool);
      }
    }
    values = skip ? guessed : std::min(values, guessed);
    auto choice = chooses_ && values == guessed ? choice_in(arguments) : std::nullopt;
    bool masked = indexes_ && values && has_mask(arguments[1]);

    {
      Inside nested(skip);
      if (!skip || backend == DispatchKey::CUDA || !skip_on_host(op, stack)) op.redispatchBoxed(keys, stack);
    }
    has_skipped = has_skipped || skip;
    for (const Tensor& tensor : writes) settle(tensor, values, skip, !makes_outputs_);
    auto results = c10::ArrayRef(*stack).slice(stack->size() - op.schema().returns().size());
    for (size_t i = 0; i < results.size(); i++) {
      visit_tensors(results[i], [&](const Tensor& tensor) {
        if (!op.schema().returns()[i].alias_info()) settle(tensor, values, skip, false);
        if (choice && tensor.dtype() == c10::kLong && has_data(tensor) && tensor.numel() <= limits.integers) {
          fill_evenly(tensor, tensor.dim() == choice->dims ? choice->dim : -1, choice->among);
          marks.set(tensor, spread);
        }
      });
    }
    if ((reveals_ || masked) && values) tell_of_read(name_.c_str(), values, results.empty() ? IValue() : results[0]);
  }

 private:
  struct Choice {
    int64_t dims, dim, among;
  };

  std::optional<Choice> choice_in(const IValue* arguments) const {
    const Tensor& scores = arguments[0].toTensor();
    if (!is_float(scores) || !scores.dim() || !scores.numel()) return std::nullopt;
    if (dim_ >= 0 && arguments[dim_].isNone()) return Choice{-1, -1, scores.numel()};
    int64_t dim = c10::maybe_wrap_dim(dim_ >= 0 ? arguments[dim_].toInt() : -1, scores.dim());
    return Choice{scores.dim(), dim, scores.size(dim)};
  }

  // Whether it writes floats that may be a mask or the draws for one. Those decide shapes, so they are computed.
  bool derives(const IValue* arguments, const Tensors& reads) const {
    if (name_ == "uniform_") return arguments[1].toDouble() == 0 && arguments[2].toDouble() == 1;
    if (name_ == "fill_") return arguments[1].isScalar() && arguments[1].toScalar().equal(1);
    if (name_ != "copy_" || reads.size() != 1) return false;
    const Tensor& source = reads[0];
    if (!is_float(source) || is_derived(source)) return true;
    if (!source.is_cpu() || source.numel() <= limits.floats || is_large(source)) return false;
    Inside nested;
    Plain plain;
    return source.eq(0).logical_or(source.eq(1)).all().item().toBool();
  }

  bool is_too_much(const Tensors& reads, const Tensors& writes, bool derives) const {
    int64_t least = INT64_MAX;
    for (const Tensors* tensors : {&reads, &writes}) {
      for (const Tensor& tensor : *tensors) {
        if (derives && tensor.numel() <= limits.derived) continue;
        // Dropout's masks are no data.
        if (is_large(tensor) || (draws_ && tensor.is_cuda() && tensor.element_size() == 1 && tensor.numel() > limits.floats))
          return true;
        if (tensor.is_cuda()) least = limits.integers;
      }
    }
    if (!broadcasts_ || least == INT64_MAX) return false;
    // Rows against columns make an attention mask, which is far larger than either.
    c10::DimVector sizes;
    for (const Tensor& tensor : reads) {
      if (!at::are_expandable(sizes, tensor.sizes())) return false;
      sizes = at::infer_size_dimvector(sizes, tensor.sizes());
    }
    return c10::multiply_integers(sizes) > least;
  }

  // Says what a result holds. What a skipped kernel would have updated keeps its values, as a flag of overflow should.
  void settle(const Tensor& tensor, Values values, bool skipped, bool updated) const {
    if (!has_data(tensor)) return;
    if (skipped && tensor.numel() > limits.floats) return marks.set(tensor, absent);
    if (skipped && !updated) fill(tensor, name_ == "all", name_ == "linalg_vector_norm" ? kNorm : 1);
    if (is_whole(tensor) || values > marks.of(tensor)) marks.set(tensor, values);
  }

  static bool is_mask(const IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().element_size() == 1;
  }

  static bool has_mask(const IValue& indices, Values least = computed) {
    return std::ranges::any_of(indices.toListRef(), [&](const IValue& index) {
      return is_mask(index) && (least == computed || (has_data(index.toTensor()) && marks.of(index.toTensor()) >= least));
    });
  }

  // As the kernel would, so that the result's shape is known without its values.
  static void expand_masks(IValue& indices) {
    if (!has_mask(indices)) return;
    Plain plain;
    c10::impl::GenericList expanded(indices.toList().elementType());
    for (const IValue& index : indices.toListRef()) {
      if (!is_mask(index)) expanded.push_back(index);
      else
        for (Tensor& column : index.toTensor().nonzero().unbind(1)) expanded.push_back(std::move(column));
    }
    indices = std::move(expanded);
  }

  // False if the meta kernel cannot tell the results. The CPU's then computes them, or raises its own error.
  bool skip_on_host(const OperatorHandle& op, Stack* stack) const {
    Plain plain;
    Stack call(stack->end() - count_, stack->end());
    std::vector<std::pair<Tensor, Tensor>> pairs;
    if (makes_outputs_) {
      for (IValue& argument : call) {
        if (argument.isGenerator()) argument = IValue();
        change_tensors(argument, [&](const Tensor& tensor) {
          if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
          return pairs.emplace_back(tensor, view_of(tensor, View::meta)).second;
        });
      }
      try {
        infer(op, call, [&] { op.redispatchBoxed(DispatchKeySet(DispatchKey::Meta), &call); });
      } catch (const std::exception&) {
        return false;
      }
    } else {
      call.assign(op.schema().returns().size(), IValue(call[0]));
    }
    for (auto& [real, meta] : pairs)
      if (real.sizes() != meta.sizes()) real.resize_(meta.sizes());
    for (IValue& result : call) {
      change_tensors(result, [&](const Tensor& tensor) -> Tensor {
        if (!tensor.is_meta()) return tensor;
        for (auto& [real, meta] : pairs)
          if (meta.is_same(tensor)) return real;
        return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
      });
    }
    torch::jit::drop(stack, count_);
    stack->insert(stack->end(), call.begin(), call.end());
    return true;
  }

  std::string name_;
  size_t count_;
  std::vector<bool> written_, unread_;
  int dim_;
  bool makes_outputs_ = false, indexes_, reveals_, broadcasts_, draws_, chooses_;
};

auto& waiting = *new std::vector<OperatorHandle>;

Tensor tensor_at(c10::TensorImpl* impl) {
  return Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

}  // namespace

bool is_on() { return on_read; }

bool skips() { return skipping; }

// Most meta kernels are written in Python, and a model repeats a few shapes.
void infer(const OperatorHandle& op, Stack& stack, const std::function<void()>& run) {
  thread_local auto& known = *new std::map<std::vector<int64_t>, Stack>;
  std::vector<int64_t> key{reinterpret_cast<int64_t>(&op.schema()), int64_t(c10::get_default_dtype_as_scalartype())};
  bool keeps = is_on() && !op.schema().is_mutable() &&
               std::ranges::all_of(stack, [&](const IValue& value) { return describe(value, key); });
  if (auto found = known.find(key); keeps && found != known.end()) return void(stack = found->second);
  run();
  if (keeps) known.emplace(std::move(key), stack);
}

void follow(const OperatorHandle& op) {
  if (!is_on()) return waiting.push_back(op);
  if (op.hasKernelForDispatchKey(DispatchKey::BackendSelect) || op.schema().arguments().empty()) return;
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), DispatchKey::BackendSelect,
      c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Layer>(op)), std::nullopt, nullptr, "a hollow run"));
}

// For good. The function is kept for ever.
EVERYRANK_EXPORT void everyrank_begin_hollow(const Limits* given, PyObject* function) {
  raising_in_python([&] {
    limits = *given;
    Py_INCREF(function);
    on_read = function;
    auto unlock = [] { marks.mutex_.unlock(); };
    pthread_atfork([] { marks.mutex_.lock(); }, unlock, unlock);
    for (const OperatorHandle& op : waiting) follow(op);
  });
}

EVERYRANK_EXPORT int everyrank_has_skipped() { return has_skipped; }

EVERYRANK_EXPORT int everyrank_values_of(c10::TensorImpl* impl) {
  Tensor tensor = tensor_at(impl);
  return has_data(tensor) ? marks.of(tensor) : computed;
}

EVERYRANK_EXPORT void everyrank_mark_values(c10::TensorImpl* impl, int values) {
  if (Tensor tensor = tensor_at(impl); tensor.has_storage()) marks.set(tensor, Values(values));
}

EVERYRANK_EXPORT void everyrank_fill_with_guess(c10::TensorImpl* impl) {
  raising_in_python([&] { fill(tensor_at(impl)); });
}

}  // namespace everyrank::hollow
