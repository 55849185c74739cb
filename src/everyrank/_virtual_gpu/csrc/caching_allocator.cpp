#include "caching_allocator.h"

#include <pthread.h>

#include <array>
#include <iomanip>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <sstream>

#include "device.h"

namespace everyrank::cache {

using c10::DeviceIndex;

namespace {

constexpr int64_t MiB = 1 << 20;
constexpr int64_t kGrain = 512, kLargestSmall = MiB, kSmallSegment = 2 * MiB, kLargeSegment = 20 * MiB;
// No card has as little. Such a size is a budget for a toy model's tensors, which segments would use up at once.
constexpr int64_t kSmallestCard = 256 * MiB;
constexpr int64_t kExpandableSegment = int64_t(1) << 46;
// CUDA queues about as many launches, so work that lies further back is over even if the host never waits.
constexpr int64_t kQueueDepth = 1024;

int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

struct Count {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void add(int64_t amount) {
    current += amount;
    peak = std::max(peak, current);
    (amount > 0 ? allocated : freed) += std::abs(amount);
  }
};

enum Figure { allocations, allocated, segments, reserved, actives, active, splits, split, requested, kFigures };

// memory_counts.py reads this as an array of integers.
struct Usage {
  Count figures[kFigures][3];  // For both pools, the large one and the small one.
  int64_t refusals = 0, retries = 0, flushes = 0, largest_split = -1, limit = 0;
};

struct BySize {
  bool operator()(const Place* a, const Place* b) const;
};

struct Pool {
  c10::Stream stream;
  bool small;
  uint64_t graph;
  std::set<Place*, BySize> free;
  Place* expandable = nullptr;  // The first place of the segment that grows, if there is one.
  std::vector<bool> mapped;     // That segment's pages.

  int64_t page() const { return small ? kSmallSegment : kLargeSegment; }
};

}  // namespace

// A part of a segment.
struct Place {
  Pool* pool;
  int64_t address, size, wanted = 0;
  bool expandable = false, free = false;
  Place *before = nullptr, *after = nullptr;
  std::vector<c10::Stream> recorded;
};

namespace {

bool BySize::operator()(const Place* a, const Place* b) const {
  return std::tie(a->size, a->address) < std::tie(b->size, b->address);
}

using Event = std::unique_ptr<order::Event, void (*)(order::Event*)>;

// Given back, and not yet free.
struct Held {
  Place* place;
  int64_t since;
  std::vector<Event> events;
};

struct Card {
  Usage usage;
  std::map<std::tuple<uint64_t, c10::StreamId, bool>, Pool> pools;
  std::list<Held> held;
  std::map<int64_t, std::pair<int64_t, order::Past>> pasts;  // By their first address, each with its end.
  std::map<std::pair<int, c10::StreamId>, Place*> workspaces;
  int64_t next_address = 0, taken = 0;
};

struct Allocator {
  std::mutex mutex;
  Card cards[kMostDevices];
  std::map<uint64_t, int> graphs;  // How many CUDA graphs need each private pool.
  std::set<int> blas_handles;
  int64_t capacity = 0, workspace = 0, largest_split = INT64_MAX;
  bool expandable = false;
  // For a prediction: what others than torch take of each card, and whether a request is granted even so.
  int64_t set_aside = 0;
  bool lends = false, lending = false;

  bool is_toy() const { return capacity < kSmallestCard; }
};

// It is never destroyed, since tensors outlive static objects.
Allocator& state = *new Allocator;

Card& card_of(const Pool& pool) { return state.cards[pool.stream.device_index()]; }

void count(const Pool& pool, Figure figure, int64_t amount) {
  for (int part : {0, 1 + pool.small}) card_of(pool).usage.figures[figure][part].add(amount);
}

// Each figure of bytes follows its figure of blocks.
void count(const Pool& pool, Figure blocks, int64_t bytes, int sign) {
  count(pool, blocks, sign);
  count(pool, Figure(blocks + 1), sign * bytes);
}

void set_free(Place* place, bool free) {
  place->free = free;
  if (free)
    place->pool->free.insert(place);
  else
    place->pool->free.erase(place);
  if (!place->expandable && (place->before || place->after)) count(*place->pool, splits, place->size, free ? 1 : -1);
}

void swallow_next(Place* place) {
  std::unique_ptr<Place> next(place->after);
  place->size += next->size;
  if ((place->after = next->after)) place->after->before = place;
}

void release(Place* place) {
  count(*place->pool, actives, place->size, -1);
  count(*place->pool, requested, -place->wanted);
  if (place->after && place->after->free) {
    set_free(place->after, false);
    swallow_next(place);
  }
  if (place->before && place->before->free) {
    set_free(place = place->before, false);
    swallow_next(place);
  }
  set_free(place, true);
}

void release_held(Card& card, bool all) {
  card.held.remove_if([&](const Held& held) {
    bool over = all || card.taken - held.since > kQueueDepth ||
                std::all_of(held.events.begin(), held.events.end(),
                            [](const Event& event) { return order::is_complete(event.get()); });
    if (over) release(held.place);
    return over;
  });
}

// Takes out what was left behind in these addresses.
std::vector<order::Past> inherit(Card& card, int64_t begin, int64_t end) {
  std::vector<order::Past> earlier;
  auto entry = card.pasts.lower_bound(begin);
  if (entry != card.pasts.begin() && std::prev(entry)->second.first > begin) --entry;
  while (entry != card.pasts.end() && entry->first < end) {
    auto& [its_end, past] = entry->second;
    earlier.push_back(past);
    if (its_end > end) card.pasts.try_emplace(end, its_end, past);
    its_end = begin;
    entry = entry->first < begin ? std::next(entry) : card.pasts.erase(entry);
  }
  return earlier;
}

// Returns whether it gave anything back to the driver.
bool flush(Card& card) {
  release_held(card, true);
  int64_t before = card.usage.figures[reserved][0].current;
  for (auto& [key, pool] : card.pools) {
    if (state.graphs.contains(pool.graph)) continue;
    for (Place* place : std::set(pool.free)) {
      if (place->expandable) {
        int64_t from = place->address - pool.expandable->address;
        size_t end = std::min<size_t>((from + place->size) / pool.page(), pool.mapped.size());
        for (size_t page = round_up(from, pool.page()) / pool.page(); page < end; page++) {
          if (pool.mapped[page]) count(pool, reserved, -pool.page());
          pool.mapped[page] = false;
        }
      } else if (!place->before && !place->after) {
        set_free(place, false);
        count(pool, segments, place->size, -1);
        inherit(card, place->address, place->address + place->size);
        delete place;
      }
    }
  }
  card.usage.flushes++;
  return card.usage.figures[reserved][0].current < before;
}

bool has_room(const Pool& pool, int64_t bytes) {
  const Usage& usage = card_of(pool).usage;
  // A toy has fragments only if it was forked from a process with a larger GPU.
  int64_t excused = state.is_toy() ? usage.figures[split][0].current : 0;
  int64_t limit = std::min(usage.limit, state.capacity - state.set_aside);
  return state.lending || bytes <= limit - usage.figures[reserved][0].current + excused;
}

Place* add_segment(Pool& pool, int64_t size, bool expandable) {
  auto* place = new Place{&pool, card_of(pool).next_address, size, 0, expandable};
  card_of(pool).next_address += size;
  set_free(place, true);
  return place;
}

// Reserves the pages under the first bytes of a place.
bool map_pages(Pool& pool, const Place& place, int64_t size) {
  int64_t from = place.address - pool.expandable->address;
  size_t first = from / pool.page(), end = round_up(from + size, pool.page()) / pool.page();
  pool.mapped.resize(std::max(pool.mapped.size(), end));
  int64_t bytes = std::count(pool.mapped.begin() + first, pool.mapped.begin() + end, false) * pool.page();
  if (bytes == 0) return true;
  if (!has_room(pool, bytes)) return false;
  std::fill(pool.mapped.begin() + first, pool.mapped.begin() + end, true);
  count(pool, reserved, bytes);
  return true;
}

// The smallest free place that serves, or else a new segment, or else null.
Place* find(Pool& pool, int64_t size) {
  if (state.expandable && !state.is_toy() && !pool.expandable)
    pool.expandable = add_segment(pool, kExpandableSegment, true);
  Place key{&pool, 0, size};
  if (auto best = pool.free.lower_bound(&key); best != pool.free.end()) {
    if ((*best)->expandable) return map_pages(pool, **best, size) ? *best : nullptr;
    int64_t too_large = state.is_toy()               ? size + 1
                        : size < state.largest_split ? state.largest_split
                                                     : size + kLargeSegment;
    if ((*best)->size < too_large) return *best;
  }
  int64_t segment = state.is_toy()                           ? size
                    : pool.small || size < kLargeSegment / 2 ? pool.page()
                                                             : round_up(size, kSmallSegment);
  if (!has_room(pool, segment)) return nullptr;
  count(pool, segments, segment, +1);
  return add_segment(pool, segment, false);
}

void split_off_rest(Place* place, int64_t size) {
  int64_t rest = place->size - size;
  bool finely = place->pool->small || place->expandable;
  if (finely ? rest < kGrain : rest <= kLargestSmall || size >= state.largest_split) return;
  auto* next = new Place{place->pool, place->address + size, rest, 0, place->expandable, false, place, place->after};
  if (next->after) next->after->before = next;
  place->after = next;
  place->size = size;
  set_free(next, true);
}

std::string readable(double bytes) {
  int unit = 0;
  for (; bytes >= 1024 && unit < 3; unit++) bytes /= 1024;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit ? 2 : 0) << bytes << ' '
       << std::array{"bytes", "KiB", "MiB", "GiB"}[unit];
  return text.str();
}

[[noreturn]] void refuse(DeviceIndex index, int64_t size) {
  Usage& usage = state.cards[index].usage;
  int64_t in_use = usage.figures[allocated][0].current;
  usage.refusals++;
  C10_THROW_ERROR(OutOfMemoryError,
                  c10::str("CUDA out of memory. Tried to allocate ", readable(size), ". Virtual GPU ", int(index),
                           " allows this process ", readable(usage.limit), ", of which ", readable(in_use),
                           " is allocated, and ", readable(usage.figures[reserved][0].current - in_use),
                           " is reserved by PyTorch but unallocated."));
}

Grant take_locked(c10::Stream stream, int64_t bytes, uint64_t graph) {
  Card& card = state.cards[stream.device_index()];
  int64_t size = round_up(bytes, kGrain);
  bool small = size <= kLargestSmall;
  Pool& pool = card.pools.try_emplace({graph, stream.id(), small}, Pool{stream, small, graph}).first->second;
  card.taken++;
  if (!graph) release_held(card, false);
  Place* place = find(pool, size);
  if (!place) {
    // A card also waits for the device here. No program can count on that, so it must not hide a race.
    card.usage.retries++;
    flush(card);
    state.lending = state.lends;
    place = find(pool, size);
    state.lending = false;
  }
  if (!place) refuse(stream.device_index(), size);
  set_free(place, false);
  split_off_rest(place, size);
  place->wanted = bytes;
  for (Figure figure : {allocations, actives}) count(pool, figure, place->size, +1);
  count(pool, requested, bytes);
  return {place, small, inherit(card, place->address, place->address + size)};
}

void drop_workspaces(Card& card) {
  for (auto [key, place] : std::exchange(card.workspaces, {})) {
    count(*place->pool, allocations, place->size, -1);
    release(place);
  }
}

// A thread that ends leaves its handle, and so its workspaces, to the next one.
struct BlasHandle {
  int id = 0;

  BlasHandle() {
    std::lock_guard lock(state.mutex);
    while (!state.blas_handles.insert(id).second) id++;
  }
  ~BlasHandle() {
    std::lock_guard lock(state.mutex);
    state.blas_handles.erase(id);
  }
};

void unlock() { state.mutex.unlock(); }

void reset(Usage& usage, bool peaks) {
  for (auto& figure : usage.figures) {
    for (Count& each : figure) {
      if (peaks)
        each.peak = each.current;
      else
        each.allocated = each.freed = usage.refusals = usage.retries = usage.flushes = 0;
    }
  }
}

}  // namespace

Grant take(c10::Stream stream, size_t bytes) {
  uint64_t graph = order::capture_pool(stream);
  std::lock_guard lock(state.mutex);
  return take_locked(stream, bytes, graph);
}

void give_back(Place* place, order::Past past) noexcept {
  std::vector<Event> events;
  for (c10::Stream stream : std::exchange(place->recorded, {}))
    order::record_event(events.emplace_back(order::new_event(), order::delete_event).get(), stream);
  std::lock_guard lock(state.mutex);
  Card& card = card_of(*place->pool);
  count(*place->pool, allocations, place->size, -1);
  if (!events.empty()) return card.held.push_back({place, card.taken, std::move(events)});
  if (past) card.pasts.try_emplace(place->address, place->address + place->wanted, std::move(past));
  release(place);
}

void record_stream(Place* place, c10::Stream stream) {
  std::lock_guard lock(state.mutex);
  auto& recorded = place->recorded;
  if (stream != place->pool->stream && std::find(recorded.begin(), recorded.end(), stream) == recorded.end())
    recorded.push_back(stream);
}

void keep_blas_workspace(c10::Stream stream) {
  thread_local BlasHandle handle;
  std::lock_guard lock(state.mutex);
  auto& workspaces = state.cards[stream.device_index()].workspaces;
  std::pair key(handle.id, stream.id());
  if (state.workspace && !state.is_toy() && !workspaces.contains(key))
    workspaces.emplace(key, take_locked(stream, state.workspace, 0).place);
}

void restart(int64_t capacity) {
  // A fork must take this lock before that of the order of streams, whose handlers are therefore made first.
  static int fork_safe = (order::is_complete(nullptr), pthread_atfork([] { state.mutex.lock(); }, unlock, unlock));
  std::lock_guard lock(state.mutex);
  state.capacity = capacity;
  for (Card& card : state.cards) {
    drop_workspaces(card);
    flush(card);
    card.pasts.clear();
    for (bool peaks : {true, false}) reset(card.usage, peaks);
    card.usage.limit = capacity;
  }
}

EVERYRANK_EXPORT void everyrank_configure_cache(int expandable, int64_t largest_split) {
  std::lock_guard lock(state.mutex);
  state.expandable = expandable;
  state.largest_split = largest_split > 0 ? largest_split : INT64_MAX;
}

EVERYRANK_EXPORT void everyrank_set_blas_workspace(int64_t bytes) {
  std::lock_guard lock(state.mutex);
  state.workspace = bytes;
}

EVERYRANK_EXPORT void everyrank_lend_memory(int64_t set_aside) {
  std::lock_guard lock(state.mutex);
  state.lends = true;
  state.set_aside = set_aside;
}

EVERYRANK_EXPORT void everyrank_empty_cache() {
  raising_in_python([] {
    for (DeviceIndex index = 0; index < kMostDevices - 1; index++) {
      std::unique_lock lock(state.mutex);
      bool freed = flush(state.cards[index]);
      lock.unlock();
      // cudaFree waits for the device.
      if (freed) order::synchronize_device(index);
    }
  });
}

EVERYRANK_EXPORT void everyrank_count_graph(int pool, int change) {
  std::lock_guard lock(state.mutex);
  if (!(state.graphs[pool] += change)) state.graphs.erase(pool);
}

EVERYRANK_EXPORT void everyrank_drop_workspaces() {
  std::lock_guard lock(state.mutex);
  for (Card& card : state.cards) drop_workspaces(card);
}

EVERYRANK_EXPORT void everyrank_read_usage(int index, Usage* into) {
  std::lock_guard lock(state.mutex);
  *into = state.cards[index].usage;
  if (state.largest_split != INT64_MAX) into->largest_split = state.largest_split;
}

EVERYRANK_EXPORT void everyrank_limit_memory(int index, int64_t bytes) {
  std::lock_guard lock(state.mutex);
  state.cards[index].usage.limit = bytes;
}

EVERYRANK_EXPORT void everyrank_reset_usage(int index, int peaks) {
  std::lock_guard lock(state.mutex);
  reset(state.cards[index].usage, peaks);
}

}  // namespace everyrank::cache
