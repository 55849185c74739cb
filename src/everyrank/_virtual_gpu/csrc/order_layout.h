// Which bytes a tensor covers, exactly, so that two streams may work on different columns of one matrix.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

namespace everyrank::order {

using Address = std::intptr_t;

struct Layout {
  using Dimension = std::pair<int64_t, int64_t>;  // The stride in bytes, and the size.

  Address begin = 0;
  Address end = 0;
  int64_t run = 0;               // The length of each unbroken piece.
  std::vector<Dimension> outer;  // How the pieces repeat, by growing stride. Empty if there is only one.
  // For the parts that indices pick: all of the above is repeated at each of these distances from `begin`.
  struct Picks {
    std::vector<int64_t> offsets;
    int64_t extent;
    bool sorted = false;
  };
  std::shared_ptr<Picks> picks;

  Layout(const void* data, int64_t bytes, std::vector<Dimension> dimensions = {})
      : begin(reinterpret_cast<Address>(data)), run(bytes) {
    std::sort(dimensions.begin(), dimensions.end());
    int64_t reach = 0;
    for (auto [stride, size] : dimensions) {
      if (size == 1) continue;
      if (outer.empty() && stride <= run) {
        run += stride * (size - 1);
      } else {
        outer.emplace_back(stride, size);
        reach += stride * (size - 1);
      }
    }
    end = begin + reach + run;
  }

  // `offsets` must not be empty.
  void repeat_at(std::vector<int64_t> offsets) {
    int64_t least = *std::min_element(offsets.begin(), offsets.end());
    int64_t most = *std::max_element(offsets.begin(), offsets.end());
    for (int64_t& offset : offsets) offset -= least;
    picks = std::make_shared<Picks>(Picks{std::move(offsets), end - begin});
    begin += least;
    end += most;
  }

  bool is_unbroken() const { return outer.empty() && !picks; }

  bool operator<(const Layout& other) const {
    return std::tie(begin, end, run, outer, picks) <
           std::tie(other.begin, other.end, other.run, other.outer, other.picks);
  }

  bool overlaps(const Layout& other) const {
    return any_piece(other.begin, other.end,
                     [&](Address piece) { return other.any_piece(piece, piece + run, [](Address) { return true; }); });
  }

  // Whether `test` holds for the start of some piece that has a byte in [low, high).
  template <class Test>
  bool any_piece(Address low, Address high, const Test& test) const {
    if (!picks) return any_piece(outer.size(), begin, end - begin, low, high, test);
    auto first = picks->offsets.begin(), last = picks->offsets.end();
    if (low > begin || high < end) {
      // Few are ever compared with another access, so none is sorted before that.
      if (!std::exchange(picks->sorted, true)) std::sort(first, last);
      first = std::upper_bound(first, last, low - begin - picks->extent);
      last = std::lower_bound(first, last, high - begin);
    }
    return std::any_of(first, last, [&](int64_t offset) {
      return any_piece(outer.size(), begin + offset, picks->extent, low, high, test);
    });
  }

 private:
  template <class Test>
  bool any_piece(size_t depth, Address start, int64_t extent, Address low, Address high, const Test& test) const {
    if (start >= high || start + extent <= low) return false;
    if (depth == 0) return test(start);
    auto [stride, size] = outer[depth - 1];
    int64_t inner = extent - stride * (size - 1);
    for (int64_t at = std::max<int64_t>(0, (low - start - inner) / stride); at < size; at++) {
      if (start + at * stride >= high) break;
      if (any_piece(depth - 1, start + at * stride, inner, low, high, test)) return true;
    }
    return false;
  }
};

}  // namespace everyrank::order
