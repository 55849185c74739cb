#include "order_state.h"

#include <c10/core/ScalarTypeToTypeMeta.h>
#include <c10/core/TensorImpl.h>

namespace everyrank::order {

namespace {

// CUDA copies only unbroken host memory. torch makes any other unbroken first, on the host.
const std::shared_ptr<Block>* block_of(const Touch& touch) {
  auto* block = checker().find(touch.layout.begin);
  return block && ((*block)->owner || touch.layout.is_unbroken()) ? block : nullptr;
}

void add_conflicts(const Touches& touches, Calls& calls) {
  if (checker().calls.empty()) return;
  for (const Touch& touch : touches) {
    auto* block = block_of(touch);
    if (!block) continue;
    for (const CallUse& use : (*block)->calls) {
      if ((touch.writes() || use.write) && touch.layout.overlaps(use.layout)) calls.push_back(use.call);
    }
  }
}

// Takes the lock, and gives it up.
void note_and_announce(Lock& lock, Access access, const Touches& touches) {
  std::vector<Race> races;
  for (const Touch& touch : touches) {
    auto* block = block_of(touch);
    if (!block || touch.by_index) continue;
    access.write = touch.writes();
    note(**block, touch.layout, access, races);
    if ((*block)->pinned) begin_copy(*block, touch.layout, access);
  }
  lock.unlock();
  for (const Race& race : races) announce(race);
}

// Whether another stream has work on these blocks that this one has not waited for.
bool may_race(c10::Stream stream, const Touches& touches) {
  Lock lock(checker().mutex);
  const Clock& clock = timeline_of(stream).clock;
  return std::any_of(touches.begin(), touches.end(), [&](const Touch& touch) {
    auto* block = block_of(touch);
    return block && std::any_of((*block)->histories.begin(), (*block)->histories.end(),
                                [&](const History& history) { return !clock.covers(history.latest.stamp); });
  });
}

void launch_at(c10::Stream stream, const Site& site, const std::shared_ptr<const Task>& task) {
  // What a traced kernel touches is checked only if it runs now, so the host waits for it where that matters.
  if ((task->trace && may_race(stream, task->touches)) || can_run_now(stream, task->touches)) {
    wait_for(task->touches);
    Kernel kernel(stream, task->name, site);
    if (task->trace) {
      OpenPages pages;
      pages.open(task->touches);
      return kernel.touch(task->trace());
    }
    Touches touches = task->touches;
    if (task->narrow) task->narrow(touches);
    kernel.touch(touches);
    return task->prepare()();
  }
  Party party{task->name, false, stream.device_index(), stream.id(), site};
  Touches known = task->touches;
  for (Touch& touch : known) touch.by_index |= bool(task->trace);
  std::function<void()> traced = [task] { task->trace(); };
  auto compute = [task, party, prepared = task->trace ? traced : task->prepare()] {
    Touches touches = task->touches;
    if (task->narrow) task->narrow(touches);
    OpenPages pages;
    pages.open(touches);
    std::optional<Origin> moved;
    follow_unwritten(party, touches, moved);
    prepared();
  };
  python.submit(task->name, compute, [&](int64_t call) { return queue_call(call, stream, task->name, site, known); });
}

}  // namespace

bool Touches::add(const c10::TensorImpl* tensor, Use use) {
  if (!tensor || !tensor->has_storage() || tensor->numel() == 0) return false;
  auto* base = static_cast<const char*>(tensor->unsafe_storage().data());
  if (!base) return false;
  int64_t item = tensor->itemsize();
  const char* data = base + tensor->storage_offset() * item;
  std::vector<Layout::Dimension> dimensions;
  bool contiguous = tensor->is_contiguous();
  for (int64_t at = 0; !contiguous && at < tensor->dim(); at++)
    dimensions.emplace_back(tensor->strides()[at] * item, tensor->sizes()[at]);
  // Small integers may have any value.
  bool shows_mark = item > 2 || (item == 2 && c10::isFloatingType(c10::typeMetaToScalarType(tensor->dtype())));
  push_back({Layout(data, contiguous ? tensor->numel() * item : item, std::move(dimensions)), use,
             shows_mark ? int(item) : 0});
  return true;
}

bool can_run_now(c10::Stream stream, const Touches& touches) {
  if (!observed) return true;
  Lock lock(checker().mutex);
  if (!checker().captures.empty() && timeline_of(stream).capture) return false;
  Calls calls;
  add_conflicts(touches, calls);
  lock.unlock();
  return calls.empty() || python.end_soon(calls);
}

void wait_for(const Touches& touches) {
  Lock lock(checker().mutex);
  Calls calls;
  add_conflicts(touches, calls);
  lock.unlock();
  if (!calls.empty()) python.wait(calls, 0);
}

void launch(c10::Stream stream, Task given) {
  auto task = std::make_shared<const Task>(std::move(given));
  auto replay = [task](c10::Stream stream, const Site& site) { launch_at(stream, site, task); };
  if (!observed || !record(stream, task->name, task->touches, replay)) replay(stream, current_site());
}

struct Kernel::State {
  Access access;
  bool counts;
  OpenPages pages;
  std::optional<Origin> moved;
};

Kernel::Kernel(c10::Stream stream, const char* name) : Kernel(stream, name, current_site()) {}

Kernel::Kernel(c10::Stream stream, const char* name, const Site& site) : state_(new State{{{}, name, false, site}}) {
  Lock lock(checker().mutex);
  Timeline& timeline = timeline_of(stream);
  state_->counts = observed && !timeline.capture;
  if (state_->counts) state_->access.stamp = advance(timeline);
}

Kernel::~Kernel() = default;

void Kernel::touch(const Touches& touches) {
  state_->pages.open(touches);
  if (!state_->counts) return;
  Lock lock(checker().mutex);
  note_and_announce(lock, state_->access, touches);
  follow_unwritten(state_->access.party(), touches, state_->moved);
}

void Kernel::read(const void* data, size_t bytes) {
  Touches touches;
  if (bytes) touches.push_back({Layout(data, bytes), Use::move, 4});
  wait_for(touches);
  touch(touches);
}

void Kernel::write(const void* data, size_t bytes) {
  Touches touches;
  if (bytes) touches.push_back({Layout(data, bytes), Use::write});
  wait_for(touches);
  touch(touches);
}

void Kernel::write(const c10::TensorImpl* tensor) {
  Touches touches;
  touches.add(tensor, Use::write);
  wait_for(touches);
  touch(touches);
}

Calls queue_call(int64_t call, c10::Stream stream, const char* name, const Site& site, const Touches& touches) {
  Lock lock(checker().mutex);
  Timeline& timeline = timeline_of(stream);
  Calls earlier = calls_before(timeline.clock);
  Timestamp stamp = advance(timeline);
  timeline.calls.emplace_back(stamp.tick, call);
  checker().calls[call] = {&timeline, std::make_unique<Hold>(touches)};
  for (const Touch& touch : touches) {
    if (auto* block = block_of(touch)) (*block)->calls.push_back({call, touch.layout, touch.writes()});
  }
  note_and_announce(lock, {stamp, name, false, site}, touches);
  return earlier;
}

void finish_call(int64_t call) {
  Lock lock(checker().mutex);
  auto entry = checker().calls.extract(call);
  auto& calls = entry.mapped().timeline->calls;
  calls.erase(std::find_if(calls.begin(), calls.end(), [&](const auto& each) { return each.second == call; }));
  for (const auto& block : entry.mapped().hold->blocks) {
    std::erase_if(block->calls, [&](const CallUse& use) { return use.call == call; });
  }
  lock.unlock();
}

void fail_call(int64_t call) {
  Lock lock(checker().mutex);
  checker().calls.at(call).failed = true;
}

}  // namespace everyrank::order
