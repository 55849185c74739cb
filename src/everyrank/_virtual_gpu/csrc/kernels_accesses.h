// Part of kernels.cpp: which bytes an operator touches, on a device or in pinned memory.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/record_function.h>

#include "kernels_call.h"
#include "kernels_rules.h"

namespace everyrank {

inline order::Use use_of(const Rules& rules, const IValue* arguments, size_t i) {
  if (rules.updates_if.arguments.has(i))
    return rules.updates_if.holds(arguments) ? order::Use::update : order::Use::read;
  bool writes = rules.written.has(i);
  bool unread = rules.moves || rules.unread.has(i) ||
                (rules.unread_if.arguments.has(i) && rules.unread_if.holds(arguments));
  return writes ? (unread ? order::Use::write : order::Use::update) : (unread ? order::Use::move : order::Use::read);
}

inline order::Touches touches_of(const Rules& rules, const IValue* arguments) {
  order::Touches touches;
  touches.reserve(4);
  for (size_t i = 0; i < rules.count; i++) {
    visit_tensors(arguments[i], [&](const Tensor& tensor) {
      order::Use use = use_of(rules, arguments, i);
      if (!tensor.is_cuda()) return;
      if (tensor.is_sparse()) {
        touches.add(sparse(tensor)->indices().unsafeGetTensorImpl(), order::Use::read);
        touches.add(sparse(tensor)->values().unsafeGetTensorImpl(), use);
      } else if (touches.add(tensor.unsafeGetTensorImpl(), use) && i == 0) {
        touches.back().by_index = !rules.picks.empty();
      }
    });
  }
  return touches;
}

// The parts of the first argument that indices pick: where each begins, in elements, and the dimensions that it has.
struct Picked {
  std::vector<int64_t> offsets;
  std::vector<bool> indexed;
};

inline std::vector<int64_t> offsets_of(const Tensor& index, int64_t size, int64_t stride) {
  Tensor plain = index.to(c10::kLong).contiguous();
  const auto* first = plain.const_data_ptr<int64_t>();
  std::vector<int64_t> offsets(first, first + plain.numel());
  for (int64_t& offset : offsets)
    offset = std::clamp<int64_t>(offset < 0 ? offset + size : offset, 0, size - 1) * stride;
  return offsets;
}

// Nothing if the kernel takes all of it, or will refuse these arguments.
inline std::optional<Picked> picked_by(std::string_view picks, const IValue* arguments) {
  const Tensor& self = arguments[0].toTensor();
  auto is_index = [](const Tensor& index) { return index.dtype() == c10::kLong || index.dtype() == c10::kInt; };
  Picked picked{{}, std::vector<bool>(self.dim(), picks == "elements" || picks == "flat")};
  if (picks == "flat") {
    if (!self.is_contiguous() || !is_index(arguments[1].toTensor())) return std::nullopt;
    picked.offsets = offsets_of(arguments[1].toTensor(), self.numel(), 1);
    return picked;
  }
  if (picks == "indices") {
    auto indices = arguments[1].toListRef();
    std::vector<int64_t> shape;
    std::vector<std::pair<int64_t, Tensor>> given;
    for (size_t dim = 0; dim < indices.size(); dim++) {
      visit_tensors(indices[dim], [&](const Tensor& index) { given.emplace_back(dim, index); });
    }
    for (const auto& [dim, index] : given) {
      if (dim >= self.dim() || !is_index(index) || !at::are_expandable(shape, index.sizes())) return std::nullopt;
      shape = at::infer_size(shape, index.sizes());
    }
    picked.offsets.resize(c10::multiply_integers(shape));
    for (const auto& [dim, index] : given) {
      auto own = offsets_of(index.expand(shape), self.size(dim), self.stride(dim));
      for (size_t at = 0; at < own.size(); at++) picked.offsets[at] += own[at];
      picked.indexed[dim] = true;
    }
    return picked;
  }
  const Tensor& index = arguments[2].toTensor();
  int64_t dim = arguments[1].toInt() + (arguments[1].toInt() < 0 ? self.dim() : 0);
  if (dim < 0 || dim >= self.dim() || !is_index(index)) return std::nullopt;
  picked.offsets = offsets_of(index, self.size(dim), self.stride(dim));
  picked.indexed[dim] = true;
  if (picks == "rows") return picked;
  if (index.dim() != self.dim()) return std::nullopt;
  // In every other dimension, an element is where its index is.
  for (int64_t other = index.dim() - 1, inner = 1; other >= 0; inner *= index.size(other--)) {
    int64_t size = index.size(other), stride = other == dim ? 0 : self.stride(other);
    for (size_t at = 0; stride && at < picked.offsets.size(); at++) picked.offsets[at] += at / inner % size * stride;
  }
  return picked;
}

// `arguments` are the CPU's views.
inline void narrow(const Rules& rules, const IValue* arguments, order::Touches& touches) {
  if (touches.empty() || !std::exchange(touches[0].by_index, false)) return;
  auto picked = picked_by(rules.picks, arguments);
  if (!picked) return;
  if (picked->offsets.empty()) return void(touches.erase(touches.begin()));
  const Tensor& self = arguments[0].toTensor();
  int64_t item = self.element_size();
  std::vector<order::Layout::Dimension> others;
  for (int64_t dim = 0; dim < self.dim(); dim++) {
    if (!picked->indexed[dim]) others.emplace_back(self.stride(dim) * item, self.size(dim));
  }
  for (int64_t& offset : picked->offsets) offset *= item;
  order::Layout layout(self.const_data_ptr(), item, std::move(others));
  layout.repeat_at(std::move(picked->offsets));
  if (layout.end <= touches[0].layout.end) touches[0].layout = std::move(layout);
}

// torch calls this before every operator, while some copy to or from pinned memory is unfinished.
inline std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  auto inputs = call.inputs();
  c10::SmallVector<std::pair<size_t, const c10::TensorImpl*>, 4> pinned;
  bool on_device = false;
  for (size_t i = 0; i < inputs.size(); i++) {
    visit_tensors(inputs[i], [&](const Tensor& tensor) {
      on_device |= tensor.is_cuda();
      if (!on_device && !tensor.key_set().has_any(order::kWrappers) && tensor.has_storage() &&
          order::is_pinned(tensor.storage().data()))
        pinned.emplace_back(i, tensor.unsafeGetTensorImpl());
    });
  }
  auto name = on_device || pinned.empty() ? std::nullopt : call.operator_name();
  auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op) return nullptr;
  // The others only call those that do the work.
  std::string kind = rule_table.first("kind", *name);
  bool is_kernel = kind.empty() ? op->hasKernelForDispatchKey(DispatchKey::CPU)
                                : kind == "copy" || kind == "on_host" || kind == "absent";
  if (!is_kernel) return nullptr;
  order::Touches touches;
  for (auto [i, tensor] : pinned) {
    const auto* alias = op->schema().arguments().at(i).alias_info();
    touches.add(tensor, alias && alias->isWrite() ? order::Use::write : order::Use::read);
  }
  order::host_touches(touches);
  return nullptr;
}

inline void watch_host(bool wanted) {
  static at::CallbackHandle handle = at::addGlobalCallback(
      at::RecordFunctionCallback(before_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  wanted ? at::reenableCallback(handle) : at::disableCallback(handle);
}

}  // namespace everyrank
