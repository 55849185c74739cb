#pragma once

#include <ATen/core/Tensor.h>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;

// The visible devices' numbers on the machine. The first call starts the runtime.
const std::vector<int>& visible();
bool started();
bool in_bad_fork();
c10::DeviceIndex current();

// The same memory as a CPU tensor, which keeps it alive.
at::Tensor on_host(const at::Tensor& tensor);

}  // namespace sim
