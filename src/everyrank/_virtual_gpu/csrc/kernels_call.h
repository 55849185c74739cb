// Part of kernels.cpp: the tensors that stand for a device's in a call of the CPU's kernel.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "device.h"
#include "order_launch.h"

namespace everyrank {

using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;

// What the CPU does for the device is hidden from autograd, autocast and the program's modes.
struct Plain : c10::impl::ExcludeDispatchKeyGuard {
  Plain()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                                c10::python_ks) {}
};

enum class View {
  shared,  // Of the tensor's bytes, for a kernel that runs now.
  kept,    // Of the bytes that it has now, whatever becomes of it.
  zeros,   // These two stand in for it, to learn what a kernel would return.
  meta,
};

inline Tensor laid_out_like(const Tensor& model, c10::Storage storage, DispatchKey key) {
  DispatchKeySet keys = DispatchKeySet(key) | (model.key_set() & DispatchKeySet(DispatchKey::ZeroTensor));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  if (model.is_conj()) impl->_set_conj(true);
  if (model.is_neg()) impl->_set_neg(true);
  return tensor;
}

inline Tensor view_of(const Tensor& tensor, View view) {
  const c10::Storage& storage = tensor.storage();
  size_t bytes = storage.nbytes();
  size_t reach = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                                  tensor.storage_offset());
  TORCH_CHECK(reach <= bytes || tensor.numel() == 0 || tensor._is_zerotensor(),
              "CUDA error: an illegal memory access was encountered\nA tensor needs ", reach,
              " bytes, and its storage has been resized to ", bytes,
              ". FSDP frees a parameter's in this way outside the forward and backward passes.");
  if (view == View::shared) return laid_out_like(tensor, host_storage(storage), DispatchKey::CPU);
  c10::Storage::use_byte_size_t in_bytes;
  if (view == View::meta)
    return laid_out_like(tensor, {in_bytes, bytes, c10::GetAllocator(c10::kMeta), true}, DispatchKey::Meta);
  void* zeros = view == View::zeros ? std::calloc(bytes + 1, 1) : nullptr;
  if (view == View::zeros && !zeros) throw std::bad_alloc();
  c10::DataPtr data(zeros ? zeros : const_cast<void*>(storage.data()), zeros, std::free, c10::kCPU);
  return laid_out_like(tensor, {in_bytes, bytes, std::move(data), c10::GetDefaultCPUAllocator(), true},
                       DispatchKey::CPU);
}

inline at::SparseTensorImpl* sparse(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline void fill_sparse(const Tensor& tensor, const Tensor& model, const Tensor& indices, const Tensor& values) {
  sparse(tensor)->raw_resize_(sparse(model)->sparse_dim(), sparse(model)->dense_dim(), model.sizes());
  sparse(tensor)->set_indices_and_values_unsafe(indices, values);
  sparse(tensor)->set_coalesced(sparse(model)->coalesced());
}

template <class Change>
void change_tensors(IValue& value, Change&& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList changed(value.toList().elementType());
    changed.reserve(value.toListRef().size());
    for (IValue item : value.toListRef()) {
      change_tensors(item, change);
      changed.push_back(std::move(item));
    }
    value = std::move(changed);
  }
}

template <class Visit>
void visit_tensors(const IValue& value, Visit&& visit) {
  bool is_list = value.isTensorList() || value.isOptionalTensorList();
  for (const IValue& item : is_list ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

// One call of an operator: the device tensors, and the views of them that the CPU kernel gets.
class Call {
 public:
  // The new results, and the arguments that were resized.
  c10::SmallVector<Tensor, 4> made, resized;

  Call(Device device, const char* name, View view) : device_(device), name_(name), view_(view) {}

  Tensor to_host(const Tensor& tensor, bool written) {
    // CUDA takes a number from the host at the launch. Python's cannot change, and a copy would promote dtypes.
    if (!tensor.is_cuda())
      return view_ == View::kept && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone() : tensor;
    // Kernels tell by identity that an input is also the output. Those that take long lists do not ask.
    if (pairs_.size() < 16)
      for (Pair& pair : pairs_)
        if (pair.real.is_same(tensor)) {
          if (written && tensor.is_sparse()) break;
          pair.written |= written;
          return pair.view;
        }
    Tensor view;
    if (tensor.is_sparse()) {
      view = at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(DispatchKey::SparseCPU), tensor.dtype());
      fill_sparse(view, tensor, to_host(sparse(tensor)->indices(), false), to_host(sparse(tensor)->values(), written));
    } else {
      view = view_of(tensor, view_);
    }
    pairs_.push_back({tensor, view, written, view.is_sparse() ? nullptr : view.storage().data()});
    return view;
  }

  void follow_changed_arguments() {
    for (size_t i = 0, arguments = pairs_.size(); i < arguments; i++) {
      if (!pairs_[i].written) continue;
      auto [real, view, written, data] = pairs_[i];
      if (real.is_sparse()) {
        fill_sparse(real, view, to_device(sparse(view)->indices()), to_device(sparse(view)->values()));
        continue;
      }
      bool moved = view.storage().data() != data;
      if (!moved && real.sizes() == view.sizes() && real.strides() == view.strides()) continue;
      size_t bytes = view.storage().nbytes();
      if (view_ == View::shared && moved) follow_resize(real.storage(), view.storage());
      if (view_ != View::shared && bytes > real.storage().nbytes()) resize_storage(real.storage(), bytes);
      real.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
      resized.push_back(real);
    }
  }

  Tensor to_device(const Tensor& result) {
    for (Pair& pair : pairs_)
      if (pair.view.is_same(result)) return pair.real;
    if (result.is_sparse()) {
      c10::DeviceGuard on(device_);
      auto tensor =
          at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(DispatchKey::SparseCUDA), result.dtype());
      fill_sparse(tensor, result, to_device(sparse(result)->indices()), to_device(sparse(result)->values()));
      return tensor;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided && !result.is_nested() && !result.is_quantized(),
                                name_, " cannot run on a virtual GPU, which has only dense and sparse COO tensors.");
    const c10::Storage& storage = result.storage();
    for (Pair& pair : pairs_)
      if (!pair.view.is_sparse() && pair.view.storage().is_alias_of(storage))
        return laid_out_like(result, pair.real.storage(), DispatchKey::CUDA);
    Tensor tensor = made.emplace_back(laid_out_like(result, storage_for(storage), DispatchKey::CUDA));
    // A later result may share these bytes.
    if (result.use_count() > 1 || storage.use_count() > 1) pairs_.push_back({tensor, result, false, nullptr});
    return tensor;
  }

 private:
  c10::Storage storage_for(const c10::Storage& result) const {
    if (view_ == View::shared) return device_storage(result, device_);
    c10::DeviceGuard on(device_);
    return {c10::Storage::use_byte_size_t(), result.nbytes(), device_allocator(), true};
  }

  struct Pair {
    Tensor real, view;
    bool written;
    const void* data;
  };
  Device device_;
  const char* name_;
  View view_;
  c10::SmallVector<Pair, 8> pairs_;
};

}  // namespace everyrank
