// Memory that nothing has written. Only blocks that may have some are searched for the mark.
#include "order_state.h"

#include <cstring>
#include <cwchar>

namespace everyrank::order {
namespace {

// As a floating-point number of any width, the mark is finite and next to nothing.
constexpr wchar_t kWord = kMark * 0x01010101;
// The host need not have the rest of a large block.
constexpr size_t kMostMarked = 16 << 20;

Origin last_moved;

bool is_marked(const Touch& touch) {
  // Two numbers of 16 bits could look like the mark by chance.
  int words = touch.width == 4 ? 1 : 2;
  const Layout& layout = touch.layout;
  return layout.any_piece(layout.begin, layout.end, [&](Address piece) {
    auto* at = reinterpret_cast<const wchar_t*>((piece + 3) / 4 * 4);
    auto* end = reinterpret_cast<const wchar_t*>((piece + layout.run) / 4 * 4);
    for (; end - at >= words && (at = std::wmemchr(at, kWord, end - at)); at++) {
      if (end - at >= words && at[words - 1] == kWord) return true;
    }
    return false;
  });
}

// The lock is held throughout, since a layout's picks may be sorted under it.
const Origin* origin_of(const Touch& touch) {
  auto* found = touch.width ? checker().find(touch.layout.begin) : nullptr;
  if (!found || !(*found)->unwritten) return nullptr;
  Block& block = **found;
  if (is_marked(touch)) return &*block.unwritten;
  bool whole = touch.layout.is_unbroken() && touch.layout.run == block.end - block.begin;
  if (whole && block.calls.empty()) block.unwritten.reset();
  return nullptr;
}

void suspect_what_is_written(const Touches& touches, const Origin& origin) {
  for (const Touch& touch : touches) {
    auto* block = touch.writes() ? checker().find(touch.layout.begin) : nullptr;
    if (block && (*block)->owner) (*block)->unwritten = origin;
  }
}

}  // namespace

void mark_unwritten(void* data, size_t bytes) {
  if (!bytes) return;
  std::memset(data, kMark, std::min(bytes, kMostMarked));
  Origin origin{current_site(), reinterpret_cast<Address>(data)};
  Lock lock(checker().mutex);
  if (auto* block = checker().find(origin.address)) (*block)->unwritten = origin;
}

bool holds_unwritten(const Touch& touch) {
  Lock lock(checker().mutex);
  return origin_of(touch);
}

void follow_unwritten(const Party& kernel, const Touches& touches, std::optional<Origin>& moved) {
  std::vector<Race> reads;
  Lock lock(checker().mutex);
  for (const Touch& touch : touches) {
    const Origin* origin = touch.use == Use::write ? nullptr : origin_of(touch);
    if (!origin) continue;
    if (touch.use == Use::move) {
      moved = *origin;
      if (origin->address) last_moved = *origin;
    } else {
      reads.push_back({Race::unwritten, {.site = origin->site}, kernel, {}, touch.layout.begin, origin->address});
    }
  }
  if (moved) suspect_what_is_written(touches, *moved);
  lock.unlock();
  for (const Race& read : reads) announce(read);
}

void expect_from_peers(const Touches& touches) {
  Lock lock(checker().mutex);
  suspect_what_is_written(touches, {last_moved.site});
}

}  // namespace everyrank::order
