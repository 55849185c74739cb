// A run that computes only integers and small tensors. hollow.py explains it.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace c10 {
class OperatorHandle;
struct IValue;
}

namespace everyrank::hollow {

bool is_on();
// Whether the kernel that this thread launches is to make its outputs, and compute nothing.
bool skips();
// This operator has a kernel that touches data.
void follow(const c10::OperatorHandle& op);
// Has `run` replace the meta tensors on the stack with the results, unless those are known from an earlier call.
void infer(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack, const std::function<void()>& run);

// Zeros. The host need not have a large block until it is touched.
void* allocate(size_t bytes);
void release(void* data);

// These tell Python of each block that the caching allocator counts.
void taken(void* data, size_t bytes, int device) noexcept;
void given_back(void* data) noexcept;

}  // namespace everyrank::hollow
