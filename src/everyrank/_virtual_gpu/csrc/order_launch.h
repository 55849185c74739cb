// What a kernel touches, and its three ways to run: now, queued behind NCCL calls, or recorded in a graph.
#pragma once

#include "order.h"
#include "order_layout.h"
#include "order_site.h"

#include <c10/core/DispatchKeySet.h>

#include <functional>

namespace everyrank::order {

enum class Use {
  read,    // It computes with the values.
  move,    // It only puts them elsewhere, so nothing need have written them yet.
  update,  // It computes with them, and writes.
  write,
};

struct Touch {
  Layout layout;
  Use use;
  int width = 0;           // Of an element, in which the mark of unwritten memory is looked for. Zero if it is not.
  bool by_index = false;   // Indices, whose values are not known yet, will pick a part of it.

  bool writes() const { return use == Use::update || use == Use::write; }
};

struct Touches : std::vector<Touch> {
  // False, and nothing is added, for a tensor with no bytes.
  bool add(const c10::TensorImpl* tensor, Use use);
};

// False while the stream is captured, or if these bytes are still needed by an NCCL call that is slow to end.
bool can_run_now(c10::Stream stream, const Touches& touches);
// Blocks until queued work has finished with these bytes.
void wait_for(const Touches& touches);

// A kernel whose outputs exist. Its functions hold no device tensor: the bytes stay for as long as it needs them.
struct Task {
  const char* name;
  Touches touches;
  // Is called at each launch, by the thread that launches. What it returns computes, perhaps later and on another.
  std::function<std::function<void()>()> prepare;
  // Replaces what is touched `by_index`. It is called only once the indices have their values.
  std::function<void(Touches&)> narrow;
  // In place of both, for a kernel that shows what it touches only by running. Queued, it is not checked.
  std::function<Touches()> trace;
};

// Runs it now, queues it or records it.
void launch(c10::Stream stream, Task task);

using Replay = std::function<void(c10::Stream, const Site&)>;
// If the stream is being captured, adds a node to its graph and returns true.
bool record(c10::Stream stream, const char* name, const Touches& touches, Replay replay);
// The stream must be being captured.
void at_end_of_capture(c10::Stream stream, std::function<void()> action);

// Fresh device memory is filled with a mark. That goes along with every copy, to other ranks too, and a kernel that
// computes with it is reported.
constexpr uint8_t kMark = 0x0b;
void mark_unwritten(void* block, size_t bytes);
bool holds_unwritten(const Touch& touch);

// A tensor with one of these has no bytes of its own.
constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                         c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper,
                                         c10::DispatchKey::Batched});
// The host uses these bytes, which may be pinned.
void host_touches(const Touches& touches);
// Is told whether any copy to or from pinned memory is unfinished, whenever that changes.
extern void (*watch_host)(bool);

}  // namespace everyrank::order
