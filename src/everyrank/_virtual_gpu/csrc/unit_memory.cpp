// See unit_kernels.cpp.
#include "runtime.cpp"
#include "memory.cpp"
#include "hollow_memory.cpp"
#include "caching_allocator.cpp"
