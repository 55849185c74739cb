// Part of kernels.cpp: what is special about an operator. kernel_rules.py fills the table, and explains it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "kernels_cuda_rules.h"

namespace everyrank {

using Words = std::vector<std::string>;

// It is filled before any kernel is registered.
struct RuleTable {
  std::map<std::pair<std::string, std::string>, Words> words;  // By trait and operator.

  // "add" stands for all overloads, "add.out" for one, and "add." for the one without a name.
  std::optional<Words> find(const char* trait, const c10::OperatorName& op) {
    // An extension's operator may have the name of one of torch's.
    if (!op.name.starts_with("aten::")) return std::nullopt;
    std::string base = op.name.substr(6);
    for (const std::string& name : {base + '.' + op.overload_name, base}) {
      if (auto found = words.find({trait, name}); found != words.end()) return found->second;
    }
    return std::nullopt;
  }

  std::string first(const char* trait, const c10::OperatorName& op) {
    auto found = find(trait, op);
    return found && !found->empty() ? found->front() : "";
  }
};

inline RuleTable& rule_table = *new RuleTable;

inline int64_t multiprocessors = 1;

// A set of arguments.
struct Bits {
  uint64_t bits = 0;

  void add(int at) { bits |= uint64_t(1) << at; }
  bool has(int at) const { return bits >> at & 1; }
};

// Some arguments, and another whose value decides about them.
struct Condition {
  Bits arguments;
  int on = -1;
  bool negated = false;

  bool holds(const c10::IValue* given) const {
    const c10::IValue& value = given[on];
    if (value.isBool()) return value.toBool() != negated;
    if (value.isScalar()) return value.toScalar().equal(0) == negated;
    return (value.isTensor() && value.toTensor().defined()) != negated;
  }
};

struct Rules {
  enum Wait { never, before, after };

  const char* name;
  size_t count;  // Of arguments.
  Bits written, unread, from_host;
  Condition updates_if, unread_if, draws_if;
  int generator = -1, number = -1;
  bool always_fetches, moves, faster_wide, temporary, makes_outputs = false;
  std::string picks, special;
  Wait wait = never;
  std::string wait_condition;
  CudaRules cuda;

  explicit Rules(const c10::OperatorHandle& op)
      : name(op.operator_name().name.c_str()), count(op.schema().arguments().size()), cuda(op) {
    TORCH_CHECK_NOT_IMPLEMENTED(count <= 64, op.operator_name(), " has too many arguments for a virtual GPU.");
    const auto& formals = op.schema().arguments();
    auto has = [&](const char* trait) { return rule_table.find(trait, op.operator_name()).has_value(); };
    auto words = [&](const char* trait) { return rule_table.find(trait, op.operator_name()).value_or(Words()); };
    auto place = [&](const std::string& name) { return op.schema().argumentIndexWithName(name).value_or(-1); };
    auto arguments = [&](const Words& names) {
      Bits bits;
      for (const std::string& name : names)
        if (place(name) >= 0) bits.add(place(name));
      return bits;
    };
    auto condition = [&](const char* trait) {
      Words given = words(trait);
      if (given.empty()) return Condition();
      bool negated = given[0].starts_with("not ");
      int on = place(given[0].substr(negated ? 4 : 0));
      return on < 0 ? Condition() : Condition{arguments({given.begin() + 1, given.end()}), on, negated};
    };

    // What any other operator writes is an output, unless `updates_if` says otherwise.
    bool in_place = op.operator_name().name.ends_with('_');
    for (size_t i = 0; i < count; i++) {
      if (formals[i].alias_info() && formals[i].alias_info()->isWrite()) written.add(i);
      if (written.has(i) && !in_place) unread.add(i);
      if (formals[i].type()->str().starts_with("Generator")) generator = i;
      makes_outputs |= formals[i].is_out();
    }
    for (const auto& result : op.schema().returns()) makes_outputs |= !result.alias_info();
    from_host = arguments(words("from_host"));
    updates_if = condition("updates_if");
    unread_if = condition("unread_if");
    if (Words fetched = words("number"); !fetched.empty()) number = place(fetched[0]);
    always_fetches = words("number").size() > 1;
    temporary = has("temporary");
    moves = has("moves");
    faster_wide = has("faster_wide");
    draws_if = condition("draws_if");
    picks = rule_table.first("picks", op.operator_name());
    special = rule_table.first("special", op.operator_name());
    if (op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output)) wait = after;
    if (Words given = words("waits"); !given.empty()) {
      wait = given[0] == "before" ? before : after;
      wait_condition = given.size() > 1 ? given[1] : "";
    }
  }

  // Whether the host waits in this call, and then whether some of the operator's work comes after that.
  Wait wait_in(const c10::IValue* given) const {
    return wait_condition.empty() || meets(wait_condition, given) ? wait : never;
  }

  // How far a random kernel moves its generator. Each of the card's threads draws four numbers at a time.
  uint64_t offsets_used(const c10::IValue* given) const {
    if (draws_if.on >= 0 && !draws_if.holds(given)) return 0;
    // randperm draws keys to sort by, and then a number for each element, to shuffle those whose keys are equal.
    if (given[0].isInt()) return 4 + (given[0].toInt() + 3) / 4 * 4;
    auto tensor = std::find_if(given, given + count, [](const c10::IValue& value) { return value.isTensor(); });
    int64_t at_once = 4 * 2048 * multiprocessors, elements = tensor == given + count ? 1 : tensor->toTensor().numel();
    return (elements + at_once - 1) / at_once * 4;
  }

 private:
  bool meets(std::string_view condition, const c10::IValue* given) const {
    const at::Tensor& self = given[0].toTensor();
    if (condition == "mask_or_host") {
      auto is_host = [](const c10::IValue& value) {
        return value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu();
      };
      for (const c10::IValue& index : given[1].toListRef()) {
        if (is_host(index) || (index.isTensor() && index.toTensor().defined() && index.toTensor().element_size() == 1))
          return true;
      }
      return count > 2 && is_host(given[2]);
    }
    if (self.numel() == 0) return false;
    if (condition == "no_output_size") return given[1].isNone();
    if (condition == "no_range") return given[2].toScalar().toDouble() == given[3].toScalar().toDouble();
    if (condition == "long_slices") return self.dim() && self.size(given[1].toInt()) > 2048;
    if (condition == "checks_lengths") return !given[2].isNone() && !given[6].toBool();
    if (condition == "sorts")
      return !given[2].toBool() && given[1].toTensor().numel() >= int64_t(10 * std::pow(self.numel(), 0.145));
    if (condition == "comparable") {
      const at::Tensor& other = given[1].toTensor();
      return self.sizes() == other.sizes() && !(self.dtype() == other.dtype() && self.is_set_to(other));
    }
    TORCH_INTERNAL_ASSERT(condition == "not_empty", condition);
    return true;
  }
};

}  // namespace everyrank
