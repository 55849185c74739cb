// What the parts of the virtual device know of each other.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <exception>

namespace at {
struct Generator;
}
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

// A function that native.py calls through ctypes, with the GIL held.
#define EVERYRANK_EXPORT extern "C" __attribute__((visibility("default")))

namespace everyrank {

constexpr int kMostDevices = 128;

// ctypes raises the Python error that a function leaves behind.
template <class Body>
void raising_in_python(Body&& body) {
  try {
    body();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
}

// runtime.cpp

// Initialises CUDA if this is its first use, and raises in a child forked after that.
void use_cuda();
// The index of a device that exists. -1 is the current one.
c10::DeviceIndex checked_index(c10::DeviceIndex index);
c10::Stream current_stream(c10::Device device);
// Tells Python, once for each device.
void note_memory_on(c10::DeviceIndex index);
// A CPU generator for one operator. It moves the offset of `source` on by `step`.
at::Generator draw_from(at::Generator source, uint64_t step);

// memory.cpp

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
// A CPU storage over the same bytes, which it does not own.
c10::Storage host_storage(const c10::Storage& on_device);
// A device storage that takes over the bytes of a CPU kernel's result.
c10::Storage device_storage(const c10::Storage& result, c10::Device device);
// Follows a CPU kernel that has given `host` new bytes, as it does to grow an out= argument.
void follow_resize(const c10::Storage& on_device, const c10::Storage& host);
void resize_storage(const c10::Storage& on_device, size_t bytes);
// Tensor.record_stream.
void record_use(const c10::DataPtr& data, c10::Stream stream);

// kernels.cpp

void register_kernels();

// clients.cpp

void serve_clients();
void give_autograd_its_threads(int devices);

}  // namespace everyrank
