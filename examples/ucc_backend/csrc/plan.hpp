// From tensors to UCC's arguments: flat buffers, counts, datatypes and reductions.
#pragma once

#include <ATen/ATen.h>
#include <ucc/api/ucc.h>

#include <deque>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace everyrank_ucc {

using Tensors = std::vector<at::Tensor>;

// Tensors laid end to end in one piece of memory. One contiguous tensor is used where it lies.
struct Buffer {
  Tensors parts;
  at::Tensor flat;
  bool staged = false;
  bool written = false;
  ucc_datatype_t datatype = UCC_DT_UINT8;
  uint64_t units = 1;  // UCC's elements for each of torch's.
  std::vector<uint64_t> counts, offsets;

  ucc_coll_buffer_info_t whole() const {
    return {flat.data_ptr(), flat.numel() * units, datatype, UCC_MEMORY_TYPE_HOST};
  }

  ucc_coll_buffer_info_v_t pieces() {
    return {flat.data_ptr(), counts.data(), offsets.data(), datatype, UCC_MEMORY_TYPE_HOST};
  }

  void cut(const std::vector<int64_t>& elements) {
    counts.clear();
    offsets.clear();
    uint64_t offset = 0;
    for (int64_t count : elements) {
      counts.push_back(count * units);
      offsets.push_back(std::exchange(offset, offset + counts.back()));
    }
  }

  bool even() const { return std::equal(counts.begin() + 1, counts.end(), counts.begin()); }

  // Calls `copy(part, its place in flat)` for each part.
  template <typename Copy>
  void transfer(Copy copy) const {
    c10::InferenceMode no_autograd;  // Also the one mode that may write to every kind of tensor.
    int64_t offset = 0;
    for (const auto& part : parts) {
      copy(part, flat.narrow(0, offset, part.numel()).view(part.sizes()));
      offset += part.numel();
    }
  }
};

inline ucc_datatype_t reduced_datatype(at::ScalarType type) {
  switch (type) {
    case at::kBool:
    case at::kByte: return UCC_DT_UINT8;
    case at::kChar: return UCC_DT_INT8;
    case at::kShort: return UCC_DT_INT16;
    case at::kInt: return UCC_DT_INT32;
    case at::kLong: return UCC_DT_INT64;
    case at::kUInt16: return UCC_DT_UINT16;
    case at::kUInt32: return UCC_DT_UINT32;
    case at::kUInt64: return UCC_DT_UINT64;
    case at::kBFloat16: return UCC_DT_BFLOAT16;
    case at::kFloat: return UCC_DT_FLOAT32;
    case at::kDouble: return UCC_DT_FLOAT64;
    case at::kComplexFloat: return UCC_DT_FLOAT32_COMPLEX;
    case at::kComplexDouble: return UCC_DT_FLOAT64_COMPLEX;
    default: TORCH_CHECK(false, "UCC does not support reducing ", type);
  }
}

// UCC notices a bad pair only in mid-operation and on some ranks, so it is refused here, on all of them.
inline ucc_reduction_op_t reduction(const c10d::ReduceOp& op, at::ScalarType type) {
  const bool integral = at::isIntegralType(type, /*includeBool=*/true);
  const auto only_if = [&](bool valid, ucc_reduction_op_t result) {
    TORCH_CHECK(valid, "UCC does not support this reduce op on ", type);
    return result;
  };
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return type == at::kBool ? UCC_OP_MAX : UCC_OP_SUM;
    case c10d::ReduceOp::PRODUCT: return UCC_OP_PROD;
    case c10d::ReduceOp::AVG: return only_if(!integral, UCC_OP_AVG);
    case c10d::ReduceOp::MIN: return only_if(!at::isComplexType(type), UCC_OP_MIN);
    case c10d::ReduceOp::MAX: return only_if(!at::isComplexType(type), UCC_OP_MAX);
    case c10d::ReduceOp::BAND: return only_if(integral, UCC_OP_BAND);
    case c10d::ReduceOp::BOR: return only_if(integral, UCC_OP_BOR);
    case c10d::ReduceOp::BXOR: return only_if(integral, UCC_OP_BXOR);
    default: return only_if(false, UCC_OP_LAST);
  }
}

// The collectives of one call from torch, and the memory that they point into.
class Plan {
 public:
  // Without a reduce op, data travels as bytes, so every dtype works.
  explicit Plan(std::optional<c10d::ReduceOp> op = std::nullopt) : op_(std::move(op)) {}

  Buffer& read(const Tensors& parts) {
    Buffer& buffer = lay_out(parts);
    if (buffer.staged) buffer.transfer([](auto& part, const auto& place) { place.copy_(part); });
    return buffer;
  }

  Buffer& write(const Tensors& parts) { return mark_written(lay_out(parts)); }

  Buffer& update(const Tensors& parts) { return mark_written(read(parts)); }

  // An input that may be a view of the output, or the reverse, as in FSDP. UCC allows no overlap.
  Buffer& read_apart(const Tensors& parts, const Buffer& output) {
    Buffer& input = read(parts);
    TORCH_CHECK(parts[0].scalar_type() == output.parts[0].scalar_type(), "The input is ",
                parts[0].scalar_type(), " but the output is ", output.parts[0].scalar_type());
    if (input.flat.is_alias_of(output.flat)) input.flat = input.flat.clone();
    return input;
  }

  // The reference lasts until the next call.
  ucc_coll_args_t& add(ucc_coll_type_t type) {
    ucc_coll_args_t& args = collectives.emplace_back();
    args.coll_type = type;
    args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
    args.flags = UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT |
                 UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER | UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER;
    if (op_) args.op = reduction(*op_, buffers_.back().parts[0].scalar_type());
    return args;
  }

  void copy_back() const {
    for (const auto& buffer : buffers_) {
      if (buffer.staged && buffer.written) {
        buffer.transfer([](auto& part, const auto& place) { part.copy_(place); });
      }
    }
  }

  std::vector<ucc_coll_args_t> collectives;
  Tensors results;

 private:
  Buffer& mark_written(Buffer& buffer) {
    buffer.written = true;
    results.insert(results.end(), buffer.parts.begin(), buffer.parts.end());
    return buffer;
  }

  Buffer& lay_out(const Tensors& parts) {
    TORCH_CHECK(!parts.empty(), "The list of tensors is empty");
    const at::Tensor& first = parts[0];
    std::vector<int64_t> elements;
    for (const auto& part : parts) {
      TORCH_CHECK(part.is_cpu() && part.layout() == at::kStrided,
                  "This UCC backend does not support tensors other than dense ones on the CPU");
      TORCH_CHECK(part.scalar_type() == first.scalar_type(), "The tensors must have one dtype, not ",
                  first.scalar_type(), " and ", part.scalar_type());
      elements.push_back(part.numel());
    }
    // UCC has no float16 arithmetic on the CPU.
    const auto type = op_ && first.scalar_type() == at::kHalf ? at::kFloat : first.scalar_type();

    Buffer& buffer = buffers_.emplace_back();
    buffer.parts = parts;
    buffer.staged = parts.size() > 1 || type != first.scalar_type() || !first.is_contiguous() ||
                    first.is_conj() || first.is_neg();
    buffer.flat = buffer.staged ? at::empty({c10::sum_integers(elements)}, first.options().dtype(type))
                                : first.detach();
    if (op_) {
      buffer.datatype = reduced_datatype(type);
    } else {
      buffer.units = first.element_size();
    }
    buffer.cut(elements);
    return buffer;
  }

  std::optional<c10d::ReduceOp> op_;
  std::deque<Buffer> buffers_;  // A deque, because references into it must survive its growth.
};

}  // namespace everyrank_ucc
