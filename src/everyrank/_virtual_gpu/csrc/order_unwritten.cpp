// Memory that nothing has written. Only blocks that may have some are searched for the mark.
#include "hollow.h"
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

// The first byte that has the mark, or zero.
Address find_mark(const Touch& touch) {
  // Two numbers of 16 bits could look like the mark by chance.
  int words = touch.width == 4 ? 1 : 2;
  const Layout& layout = touch.layout;
  const wchar_t* at;
  bool found = layout.any_piece(layout.begin, layout.end, [&](Address piece) {
    at = reinterpret_cast<const wchar_t*>((piece + 3) / 4 * 4);
    auto* end = reinterpret_cast<const wchar_t*>((piece + layout.run) / 4 * 4);
    for (; end - at >= words && (at = std::wmemchr(at, kWord, end - at)); at++) {
      if (end - at >= words && at[words - 1] == kWord) return true;
    }
    return false;
  });
  return found ? reinterpret_cast<Address>(at) : 0;
}

struct Found {
  Address mark;
  Origin origin;
};

// The lock is held throughout, since a layout's picks may be sorted under it.
std::optional<Found> find_unwritten(const Touch& touch) {
  auto* found = touch.width ? checker().find(touch.layout.begin) : nullptr;
  if (!found || !(*found)->unwritten) return std::nullopt;
  Block& block = **found;
  if (Address mark = find_mark(touch)) return Found{mark, *block.unwritten};
  bool whole = touch.layout.is_unbroken() && touch.layout.run == block.end - block.begin;
  if (whole && block.calls.empty()) block.unwritten.reset();
  return std::nullopt;
}

// Zero if that block has been freed, since the address may be another's by now.
Address first_place(const Origin& origin) {
  auto* block = checker().find(origin.address);
  return block && (*block)->unwritten && (*block)->unwritten->address == origin.address ? origin.address : 0;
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
  return find_unwritten(touch).has_value();
}

void follow_unwritten(const Party& kernel, const Touches& touches, std::optional<Origin>& moved) {
  if (hollow::is_on()) return;
  std::vector<Race> reads;
  Lock lock(checker().mutex);
  for (const Touch& touch : touches) {
    auto found = touch.use == Use::write ? std::nullopt : find_unwritten(touch);
    if (!found) continue;
    auto [mark, origin] = *found;
    if (touch.use == Use::move) {
      moved = origin;
      if (origin.address) last_moved = origin;
    } else {
      Party source{.name = origin.address ? "empty" : "nccl", .site = origin.site};
      reads.push_back({Race::unwritten, source, kernel, {}, mark, first_place(origin)});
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
