#include "team.hpp"

#include <algorithm>
#include <stdexcept>

namespace everyrank_ucc {
namespace {

using namespace std::chrono_literals;

void check(ucc_status_t status, const char* call) {
  if (status < 0) {
    throw std::runtime_error(std::string(call) + ": " + ucc_status_string(status));
  }
}

// UCC can only be polled. Pausing for a share of the time already waited keeps short waits short, and
// leaves the cores to the other ranks during long ones.
std::chrono::nanoseconds pause_after(std::chrono::nanoseconds waited) {
  return std::clamp<std::chrono::nanoseconds>(waited / 8, 10us, 5ms);
}

}  // namespace

Team::Team(int rank, int size, Exchange exchange, std::chrono::milliseconds timeout)
    : exchange_(std::move(exchange)) {
  ucc_lib_config_h library_config;
  check(ucc_lib_config_read(nullptr, nullptr, &library_config), "ucc_lib_config_read");
  ucc_lib_params_t library_params{};
  library_params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
  library_params.thread_mode = UCC_THREAD_MULTIPLE;
  ucc_status_t status = ucc_init(&library_params, library_config, &library_);
  ucc_lib_config_release(library_config);
  check(status, "ucc_init");

  ucc_context_config_h context_config;
  check(ucc_context_config_read(library_, nullptr, &context_config), "ucc_context_config_read");
  ucc_context_params_t context_params{};
  context_params.mask = UCC_CONTEXT_PARAM_FIELD_OOB;
  context_params.oob = out_of_band(rank, size);
  status = ucc_context_create(library_, &context_params, context_config, &context_);
  ucc_context_config_release(context_config);
  if (exchange_error_) std::rethrow_exception(exchange_error_);
  check(status, "ucc_context_create");

  connect(context_params.oob, timeout);
  // UCC's one later exchange is a barrier as the context is destroyed. torch lets each rank destroy a
  // group when it likes, so that must not wait.
  exchange_ = [](const Bytes&) { return Bytes(); };
  driver_ = std::thread([this] { drive(); });
}

Team::~Team() { close(); }

ucc_oob_coll_t Team::out_of_band(int rank, int size) {
  ucc_oob_coll_t oob{};
  oob.oob_ep = rank;
  oob.n_oob_eps = size;
  oob.coll_info = this;
  oob.allgather = [](void* mine, void* all, size_t length, void* info, void** request) {
    auto* team = static_cast<Team*>(*request = info);
    try {
      auto* first = static_cast<uint8_t*>(mine);
      const Bytes received = team->exchange_(Bytes(first, first + length));
      std::copy(received.begin(), received.end(), static_cast<uint8_t*>(all));
    } catch (...) {  // An exception must not unwind through C.
      team->exchange_error_ = std::current_exception();
    }
    return UCC_OK;
  };
  oob.req_test = [](void* request) {
    return static_cast<Team*>(request)->exchange_error_ ? UCC_ERR_NO_MESSAGE : UCC_OK;
  };
  oob.req_free = [](void*) { return UCC_OK; };
  return oob;
}

void Team::connect(const ucc_oob_coll_t& oob, std::chrono::milliseconds timeout) {
  ucc_team_params_t params{};
  params.mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB |
                UCC_TEAM_PARAM_FIELD_ID;
  params.id = 1;  // It is the only team of its context.
  params.ep = oob.oob_ep;
  params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
  params.oob = oob;

  const auto began = Clock::now();
  check(ucc_team_create_post(&context_, 1, &params, &team_), "ucc_team_create_post");
  ucc_status_t status;
  for (int polls = 1; (status = ucc_team_create_test(team_)) == UCC_INPROGRESS; ++polls) {
    check(Clock::now() - began > timeout ? UCC_ERR_TIMED_OUT : UCC_OK, "ucc_team_create_test");
    ucc_context_progress(context_);
    if (polls % 16 == 0) std::this_thread::sleep_for(pause_after(Clock::now() - began));
  }
  if (exchange_error_) std::rethrow_exception(exchange_error_);
  check(status, "ucc_team_create_test");
}

void Team::start(std::vector<ucc_coll_args_t> collectives, std::chrono::milliseconds timeout, Done done) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (!failure_.empty()) throw std::runtime_error("This UCC group cannot be used any more. " + failure_);
  if (closed_) throw std::runtime_error("This UCC group has been destroyed.");

  std::vector<ucc_coll_req_h> requests;
  for (auto& collective : collectives) {
    ucc_coll_req_h request;
    const ucc_status_t status = ucc_collective_init(&collective, &request, team_);
    if (status < 0) std::for_each(requests.begin(), requests.end(), ucc_collective_finalize);
    check(status, "ucc_collective_init");
    requests.push_back(request);
  }
  last_event_ = Clock::now();
  flights_.push_back({requests, last_event_ + timeout, timeout, std::move(done)});
  for (auto request : requests) {
    if (const ucc_status_t status = ucc_collective_post(request); status < 0) {
      return fail(std::string("ucc_collective_post: ") + ucc_status_string(status));
    }
  }
  wake_.notify_one();
}

void Team::drive() {
  std::unique_lock<std::mutex> lock(mutex_);
  while (!closed_ && failure_.empty()) {
    // One call takes a collective one step further, and does not say whether it did.
    for (int step = 0; step < 32; ++step) ucc_context_progress(context_);
    if (land()) last_event_ = Clock::now();
    // Poll with nothing in flight too: a peer may still need an acknowledgement from us.
    wake_.wait_for(lock, flights_.empty() ? 20ms : pause_after(Clock::now() - last_event_));
  }
}

// Reports the flights that have ended, and says whether there were any.
bool Team::land() {
  const size_t before = flights_.size();
  for (auto flight = flights_.begin(); flight != flights_.end();) {
    bool finished = true;
    for (auto request : flight->requests) {
      const ucc_status_t status = ucc_collective_test(request);
      if (status < 0) {
        fail(std::string("A UCC operation failed: ") + ucc_status_string(status) + ".");
        return true;
      }
      finished &= status == UCC_OK;
    }
    if (finished) {
      std::for_each(flight->requests.begin(), flight->requests.end(), ucc_collective_finalize);
      flight->done(nullptr);
      flight = flights_.erase(flight);
    } else if (Clock::now() > flight->deadline) {
      fail("A UCC operation timed out after " + std::to_string(flight->timeout.count()) + " ms.");
      return true;
    } else {
      ++flight;
    }
  }
  return flights_.size() != before;
}

// UCC cannot cancel a request. Never polling again is the one way to keep it from the buffers that are
// about to be freed, so the first failure ends the whole team.
void Team::fail(const std::string& reason) {
  failure_ = reason;
  for (auto& flight : flights_) flight.done(std::make_exception_ptr(std::runtime_error(reason)));
  flights_.clear();
}

void Team::close() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    if (closed_) return;
    closed_ = true;
    if (!flights_.empty()) fail("The UCC group was destroyed with work in flight.");
  }
  wake_.notify_one();
  driver_.join();
  if (!failure_.empty()) return;  // Destroying polls, so a failed team is left to the end of the process.
  while (ucc_team_destroy(team_) == UCC_INPROGRESS) ucc_context_progress(context_);
  ucc_context_destroy(context_);
  ucc_finalize(library_);
}

}  // namespace everyrank_ucc
