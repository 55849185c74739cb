// A model of torch's caching allocator. It holds no bytes: it decides which place each tensor would get on a card, and
// from that what is reserved, what does not fit, and whose pending work a new tensor inherits.
#pragma once

#include "order.h"

#include <vector>

namespace everyrank::cache {

struct Place;

struct Grant {
  Place* place;
  bool small;
  std::vector<order::Past> earlier;  // What the last owners of this place have left unfinished.
};

// Raises torch's OutOfMemoryError. `bytes` is not zero.
Grant take(c10::Stream stream, size_t bytes);
void give_back(Place* place, order::Past past) noexcept;
// Once it is given back, the place stays taken until this stream's work is complete.
void record_stream(Place* place, c10::Stream stream);
// cuBLAS keeps a workspace for each thread and stream.
void keep_blas_workspace(c10::Stream stream);

// As in a new process, except that the tensors which it inherits stay counted.
void restart(int64_t capacity);

}  // namespace everyrank::cache
