// What the NCCL backend and Python need of the stream checker.
#pragma once

#include "order_launch.h"

namespace everyrank::order {

// One of the two parties to a race.
struct Party {
  const char* name = "";
  bool write = false;
  int device = -1;  // Negative for the host.
  int64_t stream = 0;
  Site site;
};

struct Race {
  // races.py words them, in this order.
  enum Kind { between_streams, reuse, early_write, with_host, freed_under_graph, unwritten } kind;
  Party earlier, later;
  Site freed;
  Address read = 0, source = 0;  // Of unwritten memory: where it is read, and where it was at first.
};

// A call is an NCCL call or a queued kernel. They are numbered from 1.
using Calls = std::vector<int64_t>;
// Puts a call, with the number that it is given, on its stream. Returns the unfinished calls that it must wait for.
using Enqueue = std::function<Calls(int64_t)>;

// All are called with no lock held.
struct Python {
  void (*report)(const Race&) noexcept;
  // Returns when the calls have finished, or throws. Zero seconds are no limit.
  void (*wait)(const Calls&, double seconds);
  // Whether they have ended after a short wait.
  bool (*end_soon)(const Calls&);
  void (*submit)(const char* name, std::function<void()> compute, Enqueue enqueue);
};
extern Python python;

Calls queue_call(int64_t call, c10::Stream stream, const char* name, const Site& site, const Touches& touches);
// What a call writes may have been left unwritten by another rank.
void expect_from_peers(const Touches& touches);
// The call has left its tensors alone for good. One that failed is not finished until the host has been told.
void finish_call(int64_t call);
void fail_call(int64_t call);
void synchronize_event(const Event* event, double seconds);
struct Graph;
// On the current stream of its device. Call it without the GIL.
void replay(Graph& graph);
// Takes all work so far as complete, and lets races be reported again that have been before.
void forget();
// While a thread is not observed, its kernels and copies wait for the data that they need, but are no accesses and
// order nothing. Returns whether it was observed.
bool set_observed(bool observed);

}  // namespace everyrank::order
