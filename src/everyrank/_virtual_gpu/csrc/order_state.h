// The stream checker's state. One mutex guards all of it, and is never held while the GIL is taken.
#pragma once

#include "order_calls.h"

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

namespace everyrank::order {

using Lock = std::unique_lock<std::mutex>;

struct Block;
struct Graph;
struct Mark;
struct Timeline;

// A point in a stream's work.
struct Timestamp {
  Timeline* timeline;
  uint64_t tick;
};

// A vector clock: how much of each stream's work comes before some point. What the host knows to be complete comes
// before all that is launched from now on, so it is left out, and a clock stays short however many streams there were.
struct Clock {
  std::vector<Timestamp> stamps;

  bool covers(Timestamp stamp) const;
  void join(Timestamp stamp);
  void join(const Clock& other);
};

struct Access {
  Timestamp stamp;
  const char* name;
  bool write;
  Site site;

  Party party() const;
};

struct Event {
  Clock clock;
  std::shared_ptr<Mark> mark;  // In place of the clock, if it was last recorded during a capture.
};

// A use of a block that the host did not know to be complete when the block was freed.
struct Leftover {
  Access access;
  bool awaited;  // The block's stream, or one that was recorded, comes after it.
  Site freed;
  bool reported = false;
};
using Leftovers = std::vector<std::shared_ptr<Leftover>>;

struct Remains {
  Leftovers leftovers;
};

struct PinnedCopy {
  uint64_t tick;
  std::weak_ptr<Block> block;
  Address begin, end;
  // Of a copy from the host: its bytes on pages that it shares, which cannot be protected.
  std::string edges;
  uint64_t writes;  // Of the device to the block, by then.
};

// A stream.
struct Timeline {
  int device;
  int64_t id;
  uint64_t tick = 0;      // How much has been launched.
  uint64_t complete = 0;  // How much the host knows to be complete.
  int denials = 0;        // How often a query has said no since that last grew.
  Clock clock;
  std::deque<std::pair<uint64_t, int64_t>> calls;  // The ticks and numbers of its unfinished calls.
  std::deque<PinnedCopy> copies;                   // Those that are unfinished.
  Leftovers leftovers[2];                          // In the memory that its next allocation may get, for each pool.
  Graph* capture = nullptr;
};

inline bool is_complete(Timestamp stamp) { return stamp.tick <= stamp.timeline->complete; }

// One stream's accesses to one block: the latest read and the latest write of each part.
struct History {
  Access latest;
  std::map<std::pair<Layout, bool>, Access> accesses;
  int64_t longest = 0;  // Of the parts, from the first byte to the last.
};

struct CallUse {
  int64_t call;
  Layout layout;
  bool write;
};

// Where unwritten memory was allocated.
struct Origin {
  Site site;
  Address address = 0;  // Zero if it has come through NCCL, and then the site is of the last that this rank copied.
};

struct Pinned;

struct Block {
  Address begin;
  Address end;
  Timeline* owner = nullptr;       // The stream that it was allocated on. Pinned memory has none.
  std::shared_ptr<Pinned> pinned;  // And only it has this.
  bool small = false;
  bool in_graph = false;  // It was allocated during a capture.
  std::vector<History> histories;
  std::vector<Timeline*> recorded;
  std::vector<CallUse> calls;
  Leftovers inherited;
  std::optional<Origin> unwritten;  // Set while some of it may be.
  int holders = 0;
  std::function<void()> release;  // Set once it has been freed.
  Site freed;
};

// Keeps the bytes that are touched, even if their tensors are freed. Make it with the lock, and destroy it without.
struct Hold {
  std::vector<std::shared_ptr<Block>> blocks;

  explicit Hold(const Touches& touches);
  Hold(const Hold&) = delete;
  ~Hold();
};

struct Checker {
  std::mutex mutex;
  std::map<std::pair<int, int64_t>, Timeline> timelines;
  std::map<Address, std::shared_ptr<Block>> blocks;
  struct Call {
    Timeline* timeline;
    std::unique_ptr<Hold> hold;
    bool failed = false;
  };
  std::unordered_map<int64_t, Call> calls;
  std::set<Graph*> captures;
  std::set<std::tuple<Race::Kind, Site, Site>> reported;
  bool forked = false;

  const std::shared_ptr<Block>* find(Address address);
};

extern thread_local bool observed;

// order.cpp. Those that do not say otherwise need the lock.

Checker& checker();
Timeline& timeline_of(c10::Stream stream);
Timestamp advance(Timeline& timeline);
// The unfinished calls that the clock covers, the last of each stream.
Calls calls_before(const Clock& clock);
// Checks an access against the block's earlier ones, and adds it to them.
void note(Block& block, const Layout& layout, const Access& access, std::vector<Race>& races);
// Gives a freed block's bytes back if nothing holds them. It unlocks meanwhile.
void release_if_unused(Lock& lock, std::shared_ptr<Block> block);
// Reports the race unless these lines have raced before. Call it without the lock.
void announce(const Race& race);

// order_graph.cpp

// These two return false if no capture is concerned.
bool capture_record(Event& event, Timeline& timeline);
bool capture_wait(const Event& event, Timeline& waiter);
// These raise if a capture forbids the host to wait for that, or to ask about it.
void refuse_if_captured(const Event& event);
void refuse_if_captured(const Timeline& timeline);

// order_pinned.cpp

void begin_copy(const std::shared_ptr<Block>& block, const Layout& layout, const Access& access);
// For those that the host now knows to be complete. Adds a race for each whose source has changed meanwhile.
void end_copies(Timeline& timeline, std::vector<Race>& races);
// Protects the pages again that a thread has touched while it was not observed.
void close_peeked_pages();

// While it lives, the device may touch pinned pages. It takes the lock itself.
class OpenPages {
 public:
  OpenPages() = default;
  OpenPages(const OpenPages&) = delete;
  ~OpenPages();
  void open(const Touches& touches);

 private:
  std::vector<std::shared_ptr<Block>> blocks_;
};

// order_unwritten.cpp

// Reports a kernel that computes with unwritten memory. `moved` is what it has moved so far, which then is in all that
// it writes. It takes the lock itself.
void follow_unwritten(const Party& kernel, const Touches& touches, std::optional<Origin>& moved);

}  // namespace everyrank::order
