#include "order_state.h"

#include <pthread.h>

#include <atomic>

#include "device.h"

namespace everyrank::order {

Python python;

thread_local bool observed = true;

namespace {

// More than one, so that asking about an event and then about its stream gives two noes.
constexpr int kDenials = 3;

std::atomic<int> sync_debug_mode{0};

// The host waits for all that the clock covers, and unlocks. It is a copy, since its stream may go on meanwhile.
void complete(Lock& lock, Clock clock, double seconds = 0) {
  if (Calls calls = calls_before(clock); !calls.empty()) {
    lock.unlock();
    python.wait(calls, seconds);
    lock.lock();
  }
  std::vector<Race> races;
  for (auto [timeline, tick] : clock.stamps) {
    if (tick <= timeline->complete) continue;
    timeline->complete = tick;
    timeline->denials = 0;
    end_copies(*timeline, races);
  }
  lock.unlock();
  for (Race& race : races) {
    race.later = {.name = "wait", .site = current_site()};
    announce(race);
  }
}

bool query(Lock& lock, const Clock& clock) {
  bool failed = false, denied = false;
  for (int64_t call : calls_before(clock)) {
    if (!checker().calls.at(call).failed) return false;
    failed = true;
  }
  for (Timestamp stamp : clock.stamps) {
    if (!is_complete(stamp) && stamp.timeline->denials++ < kDenials) denied = true;
  }
  if (denied && !failed) return false;
  complete(lock, clock);
  return true;
}

void tell_of_synchronization() {
  const char* words = "called a synchronizing CUDA operation";
  TORCH_CHECK(sync_debug_mode < 2, words);
  if (sync_debug_mode) TORCH_WARN(words);
}

// The access that races with this one. Of several, a write says more than a read, and a late one more than an early
// one.
const Access* rival_of(const Block& block, const Layout& layout, const Access& access) {
  const Clock& clock = access.stamp.timeline->clock;
  const Access* rival = nullptr;
  for (const History& history : block.histories) {
    if (clock.covers(history.latest.stamp)) continue;
    Layout earliest(reinterpret_cast<void*>(layout.begin - history.longest), 0);
    for (auto entry = history.accesses.lower_bound({earliest, false}); entry != history.accesses.end(); ++entry) {
      const auto& [part, other] = *entry;
      if (part.first.begin >= layout.end) break;
      if (!(access.write || other.write) || clock.covers(other.stamp) || !layout.overlaps(part.first)) continue;
      if (!rival || std::pair(other.write, other.stamp.tick) > std::pair(rival->write, rival->stamp.tick))
        rival = &other;
    }
  }
  return rival;
}

void record_on(Event& event, Timeline& timeline) {
  if (!capture_record(event, timeline)) event = {timeline.clock};
}

void wait_on(const Event& event, Timeline& waiter) {
  if (!capture_wait(event, waiter)) waiter.clock.join(event.clock);
}

}  // namespace

bool Clock::covers(Timestamp stamp) const {
  return is_complete(stamp) || std::any_of(stamps.begin(), stamps.end(), [&](Timestamp own) {
           return own.timeline == stamp.timeline && own.tick >= stamp.tick;
         });
}

void Clock::join(Timestamp stamp) {
  for (Timestamp& own : stamps) {
    if (own.timeline != stamp.timeline) continue;
    own.tick = std::max(own.tick, stamp.tick);
    return;
  }
  stamps.insert(
      std::find_if(stamps.begin(), stamps.end(), [&](Timestamp own) { return own.timeline > stamp.timeline; }), stamp);
}

void Clock::join(const Clock& other) {
  // Both are sorted by stream. Of two timestamps of one stream, the later is put first and kept.
  std::vector<Timestamp> both;
  std::merge(stamps.begin(), stamps.end(), other.stamps.begin(), other.stamps.end(), std::back_inserter(both),
             [](Timestamp a, Timestamp b) { return std::tie(a.timeline, b.tick) < std::tie(b.timeline, a.tick); });
  both.erase(std::unique(both.begin(), both.end(), [](Timestamp a, Timestamp b) { return a.timeline == b.timeline; }),
             both.end());
  std::erase_if(both, [](Timestamp stamp) { return is_complete(stamp); });
  stamps = std::move(both);
}

Party Access::party() const { return {name, write, stamp.timeline->device, stamp.timeline->id, site}; }

const std::shared_ptr<Block>* Checker::find(Address address) {
  auto after = blocks.upper_bound(address);
  return after != blocks.begin() && address < std::prev(after)->second->end ? &std::prev(after)->second : nullptr;
}

Checker& checker() {
  // It is never destroyed, since tensors are freed until the process ends.
  static Checker* one = [] {
    pthread_atfork([] { checker().mutex.lock(); }, [] { checker().mutex.unlock(); },
                   [] {
                     checker().forked = !checker().timelines.empty();
                     checker().mutex.unlock();
                   });
    return new Checker;
  }();
  return *one;
}

Timeline& timeline_of(c10::Stream stream) {
  auto [entry, added] = checker().timelines.try_emplace({stream.device_index(), stream.id()});
  if (added) std::tie(entry->second.device, entry->second.id) = entry->first;
  return entry->second;
}

Timestamp advance(Timeline& timeline) {
  Timestamp stamp{&timeline, ++timeline.tick};
  timeline.clock.join(stamp);
  return stamp;
}

Calls calls_before(const Clock& clock) {
  Calls calls;
  for (auto [timeline, tick] : clock.stamps) {
    auto after = std::lower_bound(timeline->calls.begin(), timeline->calls.end(), std::pair(tick + 1, int64_t{0}));
    if (after != timeline->calls.begin()) calls.push_back(std::prev(after)->second);
  }
  return calls;
}

void note(Block& block, const Layout& layout, const Access& access, std::vector<Race>& races) {
  Timeline* timeline = access.stamp.timeline;
  std::erase_if(block.histories, [](const History& history) { return is_complete(history.latest.stamp); });
  if (const Access* rival = rival_of(block, layout, access)) {
    races.push_back({Race::between_streams, rival->party(), access.party()});
  }
  if (access.write) {
    for (const auto& left : block.inherited) {
      if (left->reported || timeline->clock.covers(left->access.stamp)) continue;
      left->reported = true;
      races.push_back(
          {left->awaited ? Race::early_write : Race::reuse, left->access.party(), access.party(), left->freed});
    }
    block.inherited.clear();
    if (layout.is_unbroken() && layout.begin == block.begin && layout.end >= block.end) {
      std::erase_if(block.histories,
                    [&](const History& history) { return timeline->clock.covers(history.latest.stamp); });
    }
  }
  auto own = std::find_if(block.histories.begin(), block.histories.end(),
                          [&](const History& history) { return history.latest.stamp.timeline == timeline; });
  History& history = own == block.histories.end() ? block.histories.emplace_back() : *own;
  history.latest = access;
  history.longest = std::max<int64_t>(history.longest, layout.end - layout.begin);
  history.accesses.insert_or_assign({layout, access.write}, access);
}

void release_if_unused(Lock& lock, std::shared_ptr<Block> block) {
  if (!block->release || block->holders) return;
  checker().blocks.erase(block->begin);
  lock.unlock();
  block->release();
  lock.lock();
}

Hold::Hold(const Touches& touches) {
  for (const Touch& touch : touches) {
    if (auto* block = checker().find(touch.layout.begin)) blocks.emplace_back(*block)->holders++;
  }
}

Hold::~Hold() {
  Lock lock(checker().mutex);
  for (auto& block : blocks) {
    block->holders--;
    release_if_unused(lock, block);
  }
}

void announce(const Race& race) {
  Lock lock(checker().mutex);
  bool about_a_free = race.kind == Race::reuse || race.kind == Race::freed_under_graph;
  Site one = race.kind == Race::freed_under_graph ? race.freed : race.earlier.site;
  Site other = about_a_free ? race.freed : race.later.site;
  bool fresh = checker().reported.emplace(race.kind, std::min(one, other), std::max(one, other)).second;
  lock.unlock();
  if (fresh && python.report) python.report(race);
}

void forget() {
  Lock lock(checker().mutex);
  for (auto& [key, timeline] : checker().timelines) {
    timeline.complete = timeline.calls.empty() ? timeline.tick : timeline.calls.front().first - 1;
    timeline.denials = 0;
    std::vector<Race> forgiven;
    end_copies(timeline, forgiven);
  }
  checker().reported.clear();
  checker().forked = false;
}

bool set_observed(bool wanted) {
  Lock lock(checker().mutex);
  if (wanted) close_peeked_pages();
  return std::exchange(observed, wanted);
}

Event* new_event() { return new Event; }

void delete_event(Event* event) noexcept { delete event; }

void record_event(Event* event, c10::Stream stream) {
  Lock lock(checker().mutex);
  record_on(*event, timeline_of(stream));
}

void wait_event(const Event* event, c10::Stream waiter) {
  Lock lock(checker().mutex);
  if (event) wait_on(*event, timeline_of(waiter));
}

void wait_stream(c10::Stream waiter, c10::Stream other) {
  if (!observed || waiter == other) return;
  Lock lock(checker().mutex);
  Event event;
  record_on(event, timeline_of(other));
  wait_on(event, timeline_of(waiter));
}

void synchronize_stream(c10::Stream stream) {
  if (!observed) return;
  tell_of_synchronization();
  Lock lock(checker().mutex);
  refuse_if_captured(timeline_of(stream));
  complete(lock, timeline_of(stream).clock);
}

void synchronize_event(const Event* event) { synchronize_event(event, 0); }

void synchronize_event(const Event* event, double seconds) {
  if (!event) return;
  Lock lock(checker().mutex);
  refuse_if_captured(*event);
  complete(lock, event->clock, seconds);
}

// torch's debug mode does not tell of this wait.
void synchronize_device(c10::DeviceIndex device) {
  Lock lock(checker().mutex);
  Clock all;
  for (auto& [key, timeline] : checker().timelines) {
    if (timeline.device != device) continue;
    refuse_if_captured(timeline);
    std::erase_if(timeline.clock.stamps, [](Timestamp stamp) { return is_complete(stamp); });
    if (!timeline.clock.stamps.empty()) all.join(timeline.clock);
  }
  complete(lock, std::move(all));
}

bool query_stream(c10::Stream stream) {
  Lock lock(checker().mutex);
  refuse_if_captured(timeline_of(stream));
  return query(lock, timeline_of(stream).clock);
}

bool query_event(const Event* event) {
  if (!event) return true;
  Lock lock(checker().mutex);
  refuse_if_captured(*event);
  return query(lock, event->clock);
}

bool is_complete(const Event* event) {
  Lock lock(checker().mutex);
  return !event || std::all_of(event->clock.stamps.begin(), event->clock.stamps.end(),
                               [](Timestamp stamp) { return is_complete(stamp); });
}

void allocated(void* data, size_t bytes, c10::Stream stream, bool small, std::vector<Past> earlier) {
  auto block = std::make_shared<Block>();
  block->begin = reinterpret_cast<Address>(data);
  block->end = block->begin + bytes;
  block->small = small;
  Lock lock(checker().mutex);
  Timeline& owner = timeline_of(stream);
  block->owner = &owner;
  block->in_graph = owner.capture != nullptr;
  checker().blocks.insert_or_assign(block->begin, block);
  if (block->in_graph) return;
  // Whether it gets the very block that another stream still uses is luck, so it is taken to.
  std::erase_if(owner.leftovers[small],
                [&](const auto& left) { return left->reported || owner.clock.covers(left->access.stamp); });
  block->inherited = owner.leftovers[small];
  for (const Past& past : earlier) {
    if (past) block->inherited.insert(block->inherited.end(), past->leftovers.begin(), past->leftovers.end());
  }
}

// The caching allocator hands a freed block to the next allocation on the same stream, after waiting only for the
// streams that were recorded.
Past freed(void* data, void (*release)(void*)) noexcept {
  Lock lock(checker().mutex);
  auto* found = checker().find(reinterpret_cast<Address>(data));
  if (!found) {
    release(data);
    return nullptr;
  }
  std::shared_ptr<Block> block = *found;
  Leftovers leftovers;
  bool suspect = block->holders && !block->in_graph && block->calls.empty();
  for (const History& history : block->histories) {
    if (is_complete(history.latest.stamp) || block->in_graph || checker().forked) continue;
    auto waits = [&](const Timeline* timeline) { return timeline->clock.covers(history.latest.stamp); };
    // The allocator itself waits for a recorded stream.
    if (!waits(block->owner) && std::any_of(block->recorded.begin(), block->recorded.end(), waits)) continue;
    leftovers.push_back(std::make_shared<Leftover>(Leftover{history.latest, waits(block->owner)}));
    suspect |= !leftovers.back()->awaited;
  }
  // This takes the GIL, which most frees must do without.
  if (suspect) {
    lock.unlock();
    Site site = current_site();
    lock.lock();
    block->freed = site;
  }
  for (const auto& left : leftovers) {
    left->freed = block->freed;
    if (!left->awaited) block->owner->leftovers[block->small].push_back(left);
  }
  // If nothing wrote it, its place is still that of those before it.
  for (const auto& left : block->inherited) {
    if (left->awaited && !is_complete(left->access.stamp) && leftovers.empty()) leftovers.push_back(left);
  }
  block->release = [=] { release(data); };
  release_if_unused(lock, block);
  return leftovers.empty() ? nullptr : std::make_shared<Remains>(Remains{std::move(leftovers)});
}

void record_stream(const void* data, c10::Stream stream) {
  Lock lock(checker().mutex);
  if (auto* block = checker().find(reinterpret_cast<Address>(data))) {
    Timeline* timeline = &timeline_of(stream);
    if (auto& recorded = (*block)->recorded; std::find(recorded.begin(), recorded.end(), timeline) == recorded.end()) {
      recorded.push_back(timeline);
    }
  }
}

EVERYRANK_EXPORT void everyrank_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

EVERYRANK_EXPORT int everyrank_get_sync_debug_mode() { return sync_debug_mode; }

}  // namespace everyrank::order
