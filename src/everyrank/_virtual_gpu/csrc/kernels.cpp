// Every operator on a virtual GPU: which of our kernels serves it, and what CUDA checks and waits for at its launch.
// The headers named kernels_*.h are parts of this file, so that torch's are read once.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <sstream>

#include "kernels_launch.h"

namespace everyrank {
namespace {

// The usual kernel.
class OnHost final : public c10::OperatorKernel {
 public:
  void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    std::call_once(learned_, [&] { rules_ = new Rules(op); });
    const Rules& rules = *rules_;
    use_cuda();
    IValue* arguments = arguments_of(op, stack);
    bool indexes = rules.picks == "indices";
    if (rules.number >= 0 && fetch_number(rules, arguments) && !indexes) return run_cpu_kernel(op, stack);
    if (indexes && arguments[0].toTensor().is_cpu()) return index_on_host(op, stack);
    if (rules.special == "index_put" && fill_by_mask(arguments)) return torch::jit::drop(stack, rules.count - 1);
    // CUDA's softmax can widen half to float as it goes, and its backward narrows again. The CPU's cannot.
    std::optional<c10::ScalarType> narrowed;
    if (rules.special == "softmax" && arguments[2].toBool()) {
      TORCH_CHECK(arguments[0].toTensor().scalar_type() == c10::kHalf, "conversion is supported for Half type only");
      arguments[0] = arguments[0].toTensor().to(c10::kFloat);
      arguments[2] = false;
    } else if (rules.special == "softmax_backward" &&
               arguments[3].toScalarType() != arguments[0].toTensor().scalar_type()) {
      narrowed = arguments[3].toScalarType();
      arguments[3] = arguments[0].toTensor().scalar_type();
    }

    c10::Stream stream = current_stream(device_of(arguments, rules.count));
    admit(op, rules, arguments, stream.device());
    rules.cuda.admit(arguments, stream);
    bool is_sparse = keys.has(DispatchKey::Sparse);
    Rules::Wait wait = rules.wait_in(arguments);
    if (wait == Rules::before) order::synchronize_stream(stream);
    TORCH_CHECK_NOT_IMPLEMENTED(!is_sparse || !order::capture_pool(stream), op.operator_name(),
                                " of a sparse tensor cannot be captured on a virtual GPU.");
    order::Touches touches = touches_of(rules, arguments);
    c10::DataPtr temporary;
    if (rules.temporary) {
      c10::DeviceGuard on(stream.device());
      temporary = device_allocator()->allocate(arguments[0].toTensor().nbytes());
    }
    Launch launch(op, rules, stack, stream);
    if (is_sparse || (!hollow::skips() && (wait || order::can_run_now(stream, touches))))
      launch.run_now(std::move(touches), is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU);
    else
      launch.defer(hollow::skips());
    if (narrowed) stack->back() = stack->back().toTensor().to(*narrowed);
    if (wait == Rules::after) order::synchronize_stream(stream);
  }

 private:
  // Raises what CUDA does before it launches.
  static void admit(const OperatorHandle& op, const Rules& rules, const IValue* arguments, Device device) {
    for (size_t i = 0; i < rules.count; i++) {
      visit_tensors(arguments[i], [&](const Tensor& tensor) {
        bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !rules.written.has(i) &&
                         (tensor.unsafeGetTensorImpl()->is_wrapped_number() || rules.cuda.takes_host_number(i));
        TORCH_CHECK(tensor.device() == device || is_number || (tensor.is_cpu() && rules.from_host.has(i)),
                    "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                    tensor.device(), "! (when checking argument '", op.schema().arguments()[i].name(), "' of ",
                    rules.name, ")");
      });
    }
  }

  // Some operators take a value as a tensor from any device, and bring it to the host. True if none is left on a GPU.
  static bool fetch_number(const Rules& rules, IValue* arguments) {
    const Tensor &self = arguments[0].toTensor(), &value = arguments[rules.number].toTensor();
    if (!value.is_cuda() || value.dim() != 0) return false;
    if (value.device() == self.device() && !rules.always_fetches) return false;
    arguments[rules.number] = value.cpu();
    return self.is_cpu() && !rules.always_fetches;
  }

  static void index_on_host(const OperatorHandle& op, Stack* stack) {
    IValue* arguments = arguments_of(op, stack);
    for (size_t i = 1; i < op.schema().arguments().size(); i++)
      change_tensors(arguments[i], [&](const Tensor& tensor) {
        TORCH_CHECK(tensor.is_cpu() || i > 1,
                    "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
        TORCH_CHECK(tensor.is_cpu(), "Expected all tensors to be on the same device, but found at least two devices, ",
                    tensor.device(), " and cpu!");
        return tensor;
      });
    run_cpu_kernel(op, stack);
  }

  // One mask and one number from the host make a masked_fill_, for which the host does not wait.
  static bool fill_by_mask(const IValue* arguments) {
    const Tensor &self = arguments[0].toTensor(), &value = arguments[2].toTensor();
    if (arguments[3].toBool() || !value.is_cpu() || value.numel() != 1) return false;
    std::vector<std::pair<int64_t, Tensor>> given;
    auto indices = arguments[1].toListRef();
    for (size_t dim = 0; dim < indices.size(); dim++) {
      visit_tensors(indices[dim], [&](const Tensor& index) { given.emplace_back(dim, index); });
    }
    if (given.size() != 1) return false;
    auto [dim, mask] = given[0];
    int64_t after = self.dim() - dim - mask.dim();
    if (mask.dtype() != c10::kBool || mask.device() != self.device() || after < 0 ||
        self.sizes().slice(dim, mask.dim()) != mask.sizes())
      return false;
    while (after--) mask = mask.unsqueeze(-1);
    self.masked_fill_(mask, value.item());
    return true;
  }

  static Device device_of(const IValue* arguments, size_t count) {
    for (const IValue& argument : c10::ArrayRef(arguments, count)) {
      for (const IValue& item : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument))
        if (item.isTensor() && item.toTensor().is_cuda()) return item.toTensor().device();
      if (argument.isDevice()) return Device(c10::kCUDA, checked_index(argument.toDevice().index()));
    }
    return Device(c10::kCUDA, checked_index(-1));
  }

  std::once_flag learned_;
  // It is never freed, since queued and recorded kernels use it.
  const Rules* rules_;
};

// For kernels that touch no data, or that only call other operators.
void as_it_is(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const IValue* arguments = arguments_of(op, stack);
  c10::OptionalDeviceGuard on;
  for (size_t i = 0; i < op.schema().arguments().size() && !on.original_device(); i++) {
    if (arguments[i].isTensor() && arguments[i].toTensor().is_cuda()) on.reset_device(arguments[i].toTensor().device());
    if (arguments[i].isDevice() && arguments[i].toDevice().is_cuda()) on.reset_device(arguments[i].toDevice());
  }
  op.redispatchBoxed(DispatchKeySet(keys.has(DispatchKey::Sparse) ? DispatchKey::SparseCPU : DispatchKey::CPU), stack);
}

void view(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack); }

void refuse(const OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(), " cannot run on a virtual GPU: it needs a real CUDA kernel.");
}

// What is unwritten stays so in another dtype.
void copy_marks(const Tensor& to, const Tensor& from) {
  auto integers = [](const Tensor& tensor) {
    size_t width = tensor.element_size();
    return tensor.view(width == 2 ? c10::kShort : width == 4 ? c10::kInt : c10::kLong);
  };
  auto mark = [](const Tensor& tensor) {
    return int64_t(order::kMark * 0x0101010101010101 >> (64 - 8 * tensor.element_size()));
  };
  integers(to).masked_fill_(integers(from).eq(mark(from)), mark(to));
}

void copy(const OperatorHandle& op, Stack* stack) {
  // CUDA's own buffer for pageable memory does not take this many bytes.
  constexpr size_t kMostStaged = 4 << 20;
  use_cuda();
  IValue* arguments = arguments_of(op, stack);
  Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  c10::Stream stream = current_stream((from.is_cuda() ? from : to).device());
  std::optional<c10::Stream> peer;
  if (from.is_cuda() && to.is_cuda() && from.device() != to.device()) peer = current_stream(to.device());
  bool blocks = false, staged = false, skipped = hollow::skips();
  if (to.is_cuda() != from.is_cuda() && to.numel() && !from.is_meta() && !to.is_meta()) {
    const Tensor& host = to.is_cpu() ? to : from;
    bool pinned = order::is_pinned(host.storage().data());
    TORCH_CHECK(pinned || !order::capture_pool(stream),
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned. "
                "Please use tensor.pin_memory() or allocate the tensor with pin_memory=True.");
    bool alike = host.is_non_overlapping_and_dense() && to.strides() == from.strides() && to.dtype() == from.dtype();
    // Any other goes through a buffer, which the host fills before it goes on, or waits for.
    staged = !pinned || host.numel() != to.numel() || !(host.is_contiguous() || alike);
    blocks = !arguments[2].toBool() || (staged && (to.is_cpu() || from.nbytes() >= kMostStaged));
  }
  if (staged && from.is_cpu() && order::is_pinned(from.storage().data())) from = from.clone();
  order::Touches touches;
  auto shows_mark = [](const Tensor& tensor) { return tensor.is_floating_point() && tensor.element_size() > 1; };
  std::optional<order::Touch> converted;
  if (touches.add(from.unsafeGetTensorImpl(), order::Use::move) && from.dtype() != to.dtype() && shows_mark(from) &&
      shows_mark(to))
    converted = touches[0];
  touches.add(to.unsafeGetTensorImpl(), order::Use::write);

  if (peer) order::wait_stream(stream, *peer);
  bool now = blocks || order::can_run_now(stream, touches);
  View view = now ? View::shared : View::kept;
  // A later copy must find the host's bytes where they are now, too.
  Tensor target = to.is_cuda() || (!now && to.is_cpu()) ? view_of(to, view) : to;
  Tensor source = from.is_cuda() || (!now && from.is_cpu()) ? view_of(from, view) : from;
  if (from.is_same(to)) source = target;
  if (staged && !now && !skipped) source = source.clone();
  auto transfer = [op, target, source, converted, skipped] {
    if (skipped) return;
    Plain plain;
    Stack stack{target, source, false};
    run_cpu_kernel(op, &stack);
    if (converted && !hollow::is_on() && order::holds_unwritten(*converted)) copy_marks(target, source);
  };
  if (now) {
    order::wait_for(touches);
    order::Kernel kernel(stream, "aten::copy_");
    kernel.touch(touches);
    transfer();
  } else {
    TORCH_CHECK(at::is_expandable_to(from.sizes(), to.sizes()), "The size of tensor a (", to.sizes(),
                ") must match the size of tensor b (", from.sizes(), ")");
    order::launch(stream, {"aten::copy_", touches, [transfer] { return transfer; }});
  }
  torch::jit::drop(stack, 2);
  if (peer) order::wait_stream(*peer, stream);
  if (blocks) order::synchronize_stream(stream);
}

void fill_new(const Tensor& tensor) {
  auto& context = at::globalContext();
  if (!context.deterministicAlgorithms() || !context.deterministicFillUninitializedMemory()) {
    if (!hollow::is_on()) order::mark_unwritten(tensor.storage().mutable_data(), tensor.storage().nbytes());
  } else if (tensor.is_floating_point() || tensor.is_complex()) {
    tensor.fill_(NAN);
  } else if (c10::isIntegralType(tensor.scalar_type(), true)) {
    int bits = 8 * tensor.element_size() - c10::isSignedType(tensor.scalar_type());
    tensor.fill_(tensor.dtype() == c10::kBool ? c10::Scalar(true) : c10::Scalar(UINT64_MAX >> (64 - bits)));
  }
}

// Both empty.memory_format and empty_strided.
void empty(const OperatorHandle& op, Stack* stack) {
  IValue* arguments = arguments_of(op, stack);
  bool strided = arguments[1].isList();
  const IValue &dtype = arguments[1 + strided], &device = arguments[3 + strided], &pinned = arguments[4 + strided];
  TORCH_CHECK(pinned.isNone() || !pinned.toBool(), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on(device.isNone() ? Device(c10::kCUDA) : device.toDevice());
  auto type = c10::dtype_or_default(dtype.toOptional<c10::ScalarType>());
  DispatchKeySet keys(DispatchKey::CUDA);
  auto sizes = arguments[0].toDimVector();
  Tensor result =
      strided ? at::detail::empty_strided_generic(sizes, arguments[1].toDimVector(), device_allocator(), keys, type)
              : at::detail::empty_generic(sizes, device_allocator(), keys, type,
                                          arguments[5].toOptional<c10::MemoryFormat>());
  fill_new(result);
  torch::jit::drop(stack, 6);
  stack->push_back(std::move(result));
}

// The CPU's kernel would move the bytes unseen, so the storage grows first.
void resize(const OperatorHandle& op, Stack* stack) {
  IValue* arguments = arguments_of(op, stack);
  const Tensor& self = arguments[0].toTensor();
  auto sizes = arguments[1].toDimVector();
  at::detail::check_size_nonnegative(sizes);
  size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, self.element_size(), self.storage_offset());
  bool unchanged = self.sizes() == c10::IntArrayRef(sizes), is_empty = c10::multiply_integers(sizes) == 0;
  if (!unchanged && !is_empty && bytes > self.storage().nbytes()) resize_storage(self.storage(), bytes);
  view(op, stack);
}

void set_to_nothing(const OperatorHandle&, Stack* stack) {
  const Tensor& self = stack->back().toTensor();
  self.set_(self.new_empty({0}).storage(), 0, {0}, {});
}

void record_stream(const OperatorHandle&, Stack* stack) {
  c10::Stream stream = torch::jit::pop(stack).toStream();
  TORCH_CHECK(stream.device().is_cuda(), "Expected a stream of a CUDA device, but got one of ", stream.device());
  record_use(torch::jit::pop(stack).toTensor().storage().data_ptr(), stream);
}

template <auto function>
c10::KernelFunction boxed() {
  if constexpr (std::is_invocable_v<decltype(function), const OperatorHandle&, Stack*>)
    return c10::KernelFunction::makeFromBoxedFunction<static_cast<void (*)(const OperatorHandle&, Stack*)>(function)>();
  else
    return c10::KernelFunction::makeFromBoxedFunction<
        static_cast<void (*)(const OperatorHandle&, DispatchKeySet, Stack*)>(function)>();
}

c10::KernelFunction on_host() { return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<OnHost>()); }

bool is_composite(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

std::optional<c10::KernelFunction> dense_kernel(const OperatorHandle& op) {
  static const std::map<std::string, c10::KernelFunction (*)()> kinds = {
      {"on_host", on_host},      {"as_it_is", boxed<as_it_is>}, {"view", boxed<view>},
      {"copy", boxed<copy>},     {"empty", boxed<empty>},       {"set_to_nothing", boxed<set_to_nothing>},
      {"resize", boxed<resize>}, {"record_stream", boxed<record_stream>}};
  std::string kind = rule_table.first("kind", op.operator_name());
  if (kind == "absent") return std::nullopt;
  bool on_cpu = op.hasKernelForDispatchKey(DispatchKey::CPU);
  // An overload that only calls others is left to do so.
  if (kind == "on_host" || kind == "copy" || (kind.empty() && on_cpu)) hollow::follow(op);
  if (!kind.empty() && (on_cpu || kind != "as_it_is")) return kinds.at(kind)();
  if (on_cpu) return on_host();
  if (is_composite(op))
    return op.hasKernelForDispatchKey(DispatchKey::CUDA) ? std::optional(boxed<as_it_is>()) : std::nullopt;
  return boxed<refuse>();
}

std::optional<c10::KernelFunction> sparse_kernel(const OperatorHandle& op) {
  if (!op.hasKernelForDispatchKey(DispatchKey::SparseCPU)) return std::nullopt;
  bool is_view = !op.schema().returns().empty() && op.schema().returns()[0].alias_info() &&
                 !op.schema().returns()[0].alias_info()->isWrite();
  return is_view || rule_table.find("sparse_as_it_is", op.operator_name()) ? boxed<as_it_is>() : on_host();
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void put(const OperatorHandle& op, DispatchKey key, std::optional<c10::KernelFunction> kernel) {
  if (!kernel) return;
  // In a CUDA build this replaces a kernel, which torch would warn of.
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(*kernel),
                                                                     std::nullopt, nullptr, "a virtual GPU"));
}

}  // namespace

EVERYRANK_EXPORT void everyrank_serve_extension(const char* name, const char* overload) {
  raising_in_python([&] {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    put(op, DispatchKey::CUDA, op.hasKernelForDispatchKey(DispatchKey::CPU) ? on_host() : boxed<refuse>());
    if (op.hasKernelForDispatchKey(DispatchKey::CPU)) hollow::follow(op);
  });
}

Tensor kept_view(const Tensor& tensor) {
  // It may be written later, outside that mode.
  c10::InferenceMode normal(false);
  return view_of(tensor, View::kept);
}

// `words` are separated by commas.
EVERYRANK_EXPORT void everyrank_set_rule(const char* trait, const char* name, const char* words) {
  Words value;
  std::istringstream text(words);
  for (std::string word; std::getline(text, word, ',');) value.push_back(word);
  rule_table.words[{trait, name}] = std::move(value);
}

EVERYRANK_EXPORT void everyrank_set_multiprocessors(int count) { multiprocessors = count; }

void register_kernels() {
  order::watch_host = watch_host;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op) continue;
    // Where only CUDA has a kernel of its own, only CUDA has one for the derivative.
    if (op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
        op->hasKernelForDispatchKey(DispatchKey::CUDA) && !op->hasKernelForDispatchKey(DispatchKey::CPU))
      put(*op, DispatchKey::AutogradCUDA, boxed<as_it_is>());
    put(*op, DispatchKey::CUDA, dense_kernel(*op));
    put(*op, DispatchKey::SparseCUDA, sparse_kernel(*op));
    for (auto [key, on_cpu] : {std::pair{DispatchKey::SparseCsrCUDA, DispatchKey::SparseCsrCPU},
                               {DispatchKey::NestedTensorCUDA, DispatchKey::NestedTensorCPU},
                               {DispatchKey::QuantizedCUDA, DispatchKey::QuantizedCPU}})
      if (op->hasKernelForDispatchKey(key) || op->hasKernelForDispatchKey(on_cpu)) put(*op, key, boxed<refuse>());
  }
}

}  // namespace everyrank
