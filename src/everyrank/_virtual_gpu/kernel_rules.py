"""What is special about the way each operator is launched. ``csrc/kernels_rules.h`` reads this.

Each table goes from operators, separated by spaces, to the words of their rule. "add" stands for all
overloads, "add.out" for one, and "add." for the one without a name.
"""

from __future__ import annotations

from everyrank._virtual_gpu import native

_FUSED = "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
_PRODUCTS = "mm bmm addmm addmm_ baddbmm baddbmm_ addmv dot"
_CONVOLUTIONS = "convolution. _convolution. convolution_backward."

_RULES: dict[str, dict[str, str]] = {
    # Which of the kernels in kernels.cpp serves it, if not the usual one.
    "kind": {
        "empty.memory_format empty_strided": "empty",
        "resize_": "resize",
        "set_.": "set_to_nothing",
        "copy_.": "copy",
        "record_stream": "record_stream",
        "as_strided view. _reshape_alias unfold view_as_real view_as_complex": "view",
        # native_dropout has no argument for a generator, and finds the device's through bernoulli_.
        "set_ is_set_to native_dropout": "as_it_is",
        # CUDA has none of these, which a CPU build of torch cannot tell us.
        "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors "
        "to_mkldnn from_file": "absent",
        # These have one kernel for all devices, which then picks code by the device.
        _CONVOLUTIONS: "on_host",
        # CUDA's kernel leaves the outputs' versions alone, and FSDP2 of torch 2.6 relies on that.
        "split_with_sizes_copy.out": "on_host",
    },
    # Of sparse tensors, these touch no data or only call other operators.
    "sparse_as_it_is": {
        "empty empty_like _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_dim "
        "dense_dim _dimI _dimV _nnz is_coalesced _coalesced_ copy_ copy_sparse_to_sparse_ clone "
        "sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_": "",
    },
    # kernels.cpp has code for each of these.
    "special": {
        "_softmax. _log_softmax.": "softmax",
        "_softmax_backward_data. _log_softmax_backward_data.": "softmax_backward",
        "_index_put_impl_": "index_put",
    },
    # Arguments that may be tensors of the CPU.
    "from_host": {
        "index _index_put_impl_": "indices",
        _FUSED: "lr",
        "_ctc_loss _ctc_loss_backward": "input_lengths,target_lengths",
        "bernoulli_.Tensor": "p",
    },
    # An argument that is brought to the host: if it is on another device, or always.
    "number": {
        "fill_.Tensor": "value",
        "_index_put_impl_": "values",
        "masked_fill_.Tensor index_fill_.int_Tensor": "value,always",
    },
    # It draws random numbers only if this argument is true.
    "draws_if": {"rrelu_with_noise rrelu_with_noise_": "training"},
    # CUDA's kernel needs the room of its first argument once more.
    "temporary": {"_softmax_backward_data": ""},
    # The CPU computes these in float32, when they are given 16 bits.
    "faster_wide": {f"{_PRODUCTS} addbmm addbmm_ addmv_ _addmm_activation {_CONVOLUTIONS}": ""},
    # The host waits for the stream, before the kernel's work or after it, and perhaps on a condition. It also
    # waits after any other whose tags say that its result depends on values. These are from the records of
    # an H200, and tests/virtual_gpu holds us to them.
    "waits": {
        "index _index_put_impl_": "before,mask_or_host",
        "nonzero masked_select _ctc_loss _coalesce _to_sparse linalg_matrix_exp": "before",
        "normal.Tensor_Tensor normal.Tensor_Tensor_out normal.float_Tensor normal.float_Tensor_out": "before",
        "bincount": "before,not_empty",
        "repeat_interleave.Tensor": "before,no_output_size",
        "histc": "before,no_range",
        "segment_reduce": "before,checks_lengths",
        "isin.Tensor_Tensor isin.Tensor_Tensor_out": "before,sorts",
        "mode": "before,long_slices",
        "equal": "after,comparable",
        "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive": "after,not_empty",
        "_linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_eigvals": "after,not_empty",
        "linalg_lstsq cholesky": "after,not_empty",
    },
    # It touches only the parts of its first argument that the indices pick.
    "picks": {
        "index_select index_copy_ index_add_ index_reduce_ index_fill_": "rows",
        "gather scatter_ scatter_add_ scatter_reduce_": "elements",
        "index _index_put_impl_": "indices",
        "take put_": "flat",
    },
    # If the first of these arguments is true, the others are written, and else only read.
    "updates_if": {
        "native_batch_norm _native_batch_norm_legit": "training,running_mean,running_var",
        "batch_norm_update_stats": "input,running_mean,running_var",
        _FUSED: "grad_scale,grads",
    },
    # These compute nothing with the values that they are given, so those may be unwritten.
    "moves": {
        "fill_ zero_ normal_ uniform_ random_ bernoulli_ exponential_ cauchy_ geometric_ log_normal_ "
        "cat _chunk_cat split_with_sizes_copy flip roll tril tril_ triu triu_ where masked_fill_ "
        "masked_scatter_ index _index_put_impl_ index_select index_copy index_copy_ index_fill_ gather "
        "scatter scatter_ take put_": "",
        # torch.nn.grad passes empty tensors for their shapes.
        "convolution_backward": "",
    },
    # The same for some arguments, if the first is true.
    "unread_if": {
        "addmm addmm_ addmv addmv_ addr addbmm addbmm_ baddbmm baddbmm_": "not beta,self",
        "_fused_sgd_": "is_first_step,momentum_buffer_list",
        "rrelu_with_noise_": "self,noise",
        "scatter_reduce scatter_reduce_ index_reduce index_reduce_": "not include_self,self",
    },
}


def install() -> None:
    for trait, table in _RULES.items():
        for names, words in table.items():
            for name in names.split():
                native.library().everyrank_set_rule(trait.encode(), name.encode(), words.encode())
