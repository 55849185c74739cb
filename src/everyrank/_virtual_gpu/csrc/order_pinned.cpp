// Pinned host memory, followed by byte. The host's operators say what they touch. It also gets at the bytes without
// them (numpy, system calls), so a page is protected while all of it is unfinished, and the fault tells of the access.
// A page that has finished bytes too is left alone: a system call on those would fail with EFAULT. There a write
// shows as a change of the bytes.
#include "order_state.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <new>

#include "device.h"

namespace everyrank::order {

void (*watch_host)(bool) = nullptr;

using Range = std::pair<Address, Address>;

struct Pinned {
  struct Part {
    Address end;
    Access copy;
  };
  // By their first bytes. They do not overlap.
  using Parts = std::map<Address, Part>;

  bool owns_pages;  // Registered memory shares its first and its last with others.
  Parts read, written;
  uint64_t writes = 0;
  bool is_protected = false;
  int open = 0;              // How many copies are running just now.
  std::vector<Range> stale;  // What to protect once none is.
};

namespace {

using Parts = Pinned::Parts;

constexpr int kOpen = PROT_READ | PROT_WRITE;
const Address page_size = sysconf(_SC_PAGESIZE);
struct sigaction previous_action;
size_t unfinished_copies = 0;
auto& peeked = *new std::vector<Address>;

void handle_faults();

Address page_of(Address address) { return address / page_size * page_size; }

void set_protection(Address begin, Address end, int protection) {
  mprotect(reinterpret_cast<void*>(page_of(begin)), end - page_of(begin), protection);
}

Block* pinned_at(Address address) {
  auto* block = checker().find(address);
  return block && (*block)->pinned ? block->get() : nullptr;
}

Parts::iterator first_after(Parts& parts, Address address) {
  auto part = parts.upper_bound(address);
  return part != parts.begin() && std::prev(part)->second.end > address ? std::prev(part) : part;
}

void split_at(Parts& parts, Address address) {
  auto part = first_after(parts, address);
  if (part == parts.end() || part->first >= address) return;
  parts.emplace(address, part->second);
  part->second.end = address;
}

bool covers(Parts& parts, Address begin, Address end) {
  if (first_after(parts, end - 1) == parts.end()) return false;
  for (auto part = first_after(parts, begin); begin < end && part != parts.end() && part->first <= begin; ++part)
    begin = part->second.end;
  return begin >= end;
}

int protection_of(Block& block, Address page) {
  Pinned& pinned = *block.pinned;
  Address end = pinned.owns_pages ? std::min(page + page_size, block.end) : page + page_size;
  return covers(pinned.written, page, end) ? PROT_NONE : covers(pinned.read, page, end) ? PROT_READ : kOpen;
}

// Gives these pages the protection that their unfinished copies need.
void protect(Block& block, Address begin, Address end) {
  Pinned& pinned = *block.pinned;
  if (pinned.open) return pinned.stale.push_back({begin, end});
  for (Address page = page_of(begin); page < end;) {
    Address first = page;
    int protection = protection_of(block, page);
    do page += page_size;
    while (page < end && protection_of(block, page) == protection);
    if (protection != kOpen) {
      handle_faults();
      pinned.is_protected = true;
    }
    if (pinned.is_protected) set_protection(first, page, protection);
  }
}

std::string edges_of(Address begin, Address end) {
  auto text = [](Address from, Address to) { return std::string(reinterpret_cast<const char*>(from), to - from); };
  Address head = std::min(page_of(begin + page_size - 1), end);
  return text(begin, head) + text(std::max(page_of(end), head), end);
}

// Takes a copy that the host has run into as finished, so that the program can go on.
Race give_up(Block& block, Parts& parts, Parts::iterator part) {
  auto [begin, lost] = *part;
  parts.erase(part);
  protect(block, begin, lost.end);
  return {Race::with_host, lost.copy.party()};
}

std::optional<Race> race_at(Block& block, Address address) {
  Parts& parts = protection_of(block, page_of(address)) == PROT_NONE ? block.pinned->written : block.pinned->read;
  auto part = first_after(parts, address);
  if (part == parts.end() || part->first > address) return std::nullopt;
  return give_up(block, parts, part);
}

int announce_here(void* argument) {
  std::unique_ptr<Race> race(static_cast<Race*>(argument));
  race->later.site = current_site();
  announce(*race);
  return 0;
}

// The fault comes from an instruction of this very thread, outside any lock of ours or of malloc's, so more may be done
// here than in a handler of a signal from outside.
void on_fault(int, siginfo_t* info, void*) {
  int error = errno;
  Address address = reinterpret_cast<Address>(info->si_addr);
  std::optional<Race> race;
  bool ours = false;
  if (info->si_code == SEGV_ACCERR) {
    Lock lock(checker().mutex);
    Block* block = pinned_at(page_of(address));
    ours = block;
    if (ours && observed && !checker().forked) race = race_at(*block, address);
    if (ours && !observed) peeked.push_back(page_of(address));
    if (ours) set_protection(address, address + 1, kOpen);
  }
  if (!ours) {
    // The earlier handler may pass the signal back, and then the process must end.
    sigaction(SIGSEGV, &previous_action, nullptr);
    previous_action = {};
    if (info->si_code <= 0) raise(SIGSEGV);
  } else if (race && is_python_thread()) {
    announce_here(new Race(*race));
  } else if (race) {
    // A thread of OpenMP's must not wait for the GIL, which the thread that waits for it may hold.
    call_on_main_thread(announce_here, new Race(*race));
  }
  errno = error;
}

// This is done each time, since faulthandler may have been turned on or off meanwhile.
void handle_faults() {
  struct sigaction action = {}, old;
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGSEGV, &action, &old);
  if (old.sa_sigaction != on_fault) previous_action = old;
}

void add_block(void* data, size_t bytes, bool owns_pages) {
  auto block = std::make_shared<Block>();
  block->begin = reinterpret_cast<Address>(data);
  block->end = block->begin + bytes;
  block->pinned = std::make_shared<Pinned>(Pinned{owns_pages});
  checker().blocks.insert_or_assign(block->begin, block);
}

void forget_copies(Block& block) {
  block.pinned->read.clear();
  block.pinned->written.clear();
  if (block.pinned->is_protected) set_protection(block.begin, block.end, kOpen);
}

}  // namespace

void begin_copy(const std::shared_ptr<Block>& block, const Layout& layout, const Access& access) {
  Parts& parts = access.write ? block->pinned->written : block->pinned->read;
  split_at(parts, layout.begin);
  split_at(parts, layout.end);
  parts.erase(parts.lower_bound(layout.begin), parts.lower_bound(layout.end));
  parts.emplace(layout.begin, Pinned::Part{layout.end, access});
  protect(*block, layout.begin, layout.end);
  Parts& written = block->pinned->written;
  auto next = first_after(written, layout.begin);
  bool steady = next == written.end() || next->first >= layout.end;
  access.stamp.timeline->copies.push_back({access.stamp.tick, block, layout.begin, layout.end,
                                           steady ? edges_of(layout.begin, layout.end) : "",
                                           block->pinned->writes += access.write});
  if (!unfinished_copies++) watch_host(true);
}

void end_copies(Timeline& timeline, std::vector<Race>& races) {
  auto& copies = timeline.copies;
  for (; !copies.empty() && copies.front().tick <= timeline.complete; copies.pop_front()) {
    if (!--unfinished_copies) watch_host(false);
    const auto& [tick, held, begin, end, edges, writes] = copies.front();
    auto block = held.lock();
    if (!block || pinned_at(begin) != block.get()) continue;
    Parts& read = block->pinned->read;
    if (!edges.empty() && writes == block->pinned->writes && covers(read, begin, end) && edges != edges_of(begin, end))
      races.push_back({Race::with_host, first_after(read, begin)->second.copy.party()});
    for (Parts* parts : {&block->pinned->read, &block->pinned->written}) {
      for (auto part = first_after(*parts, begin); part != parts->end() && part->first < end;)
        part = is_complete(part->second.copy.stamp) ? parts->erase(part) : std::next(part);
    }
    protect(*block, begin, end);
  }
}

void close_peeked_pages() {
  for (Address page : std::exchange(peeked, {})) {
    if (Block* block = pinned_at(page)) protect(*block, page, page + 1);
  }
}

void OpenPages::open(const Touches& touches) {
  Lock lock(checker().mutex);
  for (const Touch& touch : touches) {
    auto* block = checker().find(touch.layout.begin);
    if (!block || !(*block)->pinned) continue;
    Pinned& pinned = *blocks_.emplace_back(*block)->pinned;
    pinned.open++;
    if (!pinned.is_protected) continue;
    set_protection(touch.layout.begin, touch.layout.end, kOpen);
    pinned.stale.push_back({touch.layout.begin, touch.layout.end});
  }
}

OpenPages::~OpenPages() {
  for (const auto& block : blocks_) {
    Lock lock(checker().mutex);
    if (--block->pinned->open) continue;
    for (auto [begin, end] : std::exchange(block->pinned->stale, {})) protect(*block, begin, end);
  }
}

void host_touches(const Touches& touches) {
  std::vector<Race> races;
  Lock lock(checker().mutex);
  for (const Touch& touch : touches) {
    Block* block = pinned_at(touch.layout.begin);
    // While it is open, this is the copy's own work.
    if (!block || block->pinned->open || !observed || checker().forked) continue;
    for (Parts* parts : {&block->pinned->written, &block->pinned->read}) {
      if (parts == &block->pinned->read && !touch.writes()) continue;
      auto part = first_after(*parts, touch.layout.begin);
      while (part != parts->end() && part->first < touch.layout.end) {
        auto next = std::next(part);
        if (touch.layout.any_piece(part->first, part->second.end, [](Address) { return true; }))
          races.push_back(give_up(*block, *parts, part));
        part = next;
      }
    }
  }
  lock.unlock();
  for (const Race& race : races) announce_here(new Race(race));
}

void* allocate_pinned(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, kOpen, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  Lock lock(checker().mutex);
  add_block(data, bytes, true);
  return data;
}

// torch's allocator of pinned memory waits for a block's copies before it hands the block out again, so this is never a
// race.
void free_pinned(void* data) noexcept {
  Lock lock(checker().mutex);
  auto* block = checker().find(reinterpret_cast<Address>(data));
  if (!block) return;
  (*block)->release = [data, bytes = (*block)->end - (*block)->begin] { munmap(data, bytes); };
  release_if_unused(lock, *block);
}

bool is_pinned(const void* data) {
  Lock lock(checker().mutex);
  return pinned_at(reinterpret_cast<Address>(data));
}

// False if a part of it is pinned already.
EVERYRANK_EXPORT int everyrank_register_pinned(void* data, size_t bytes) {
  Lock lock(checker().mutex);
  Address begin = reinterpret_cast<Address>(data);
  auto next = checker().blocks.lower_bound(begin);
  if (checker().find(begin) || (next != checker().blocks.end() && next->first < begin + Address(bytes))) return false;
  add_block(data, bytes, false);
  return true;
}

// False if it was not registered.
EVERYRANK_EXPORT int everyrank_unregister_pinned(void* data) {
  Lock lock(checker().mutex);
  Block* block = pinned_at(reinterpret_cast<Address>(data));
  if (!block || block->pinned->owns_pages || block->begin != reinterpret_cast<Address>(data)) return false;
  Touches whole;
  whole.push_back({Layout(data, block->end - block->begin), Use::write});
  lock.unlock();
  // The bytes are their owner's to free, so no queued copy may be left with them.
  raising_in_python([&] { wait_for(whole); });
  lock.lock();
  forget_copies(*block);
  checker().blocks.erase(block->begin);
  return true;
}

}  // namespace everyrank::order
