// One UCC team, and the thread that drives it. Nothing here knows torch.
#pragma once

#include <ucc/api/ucc.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace everyrank_ucc {

using Bytes = std::vector<uint8_t>;

// Given this rank's bytes, returns every rank's in rank order. UCC finds its peers with it.
using Exchange = std::function<Bytes(const Bytes&)>;

// Called once, with null for success. It must not block, since no request moves meanwhile.
using Done = std::function<void(std::exception_ptr)>;

class Team {
 public:
  Team(int rank, int size, Exchange exchange, std::chrono::milliseconds timeout);
  ~Team();

  // Starts the collectives, or throws if UCC refuses one. What they point to must live until `done`.
  void start(std::vector<ucc_coll_args_t> collectives, std::chrono::milliseconds timeout, Done done);

  // Fails whatever is still in flight, and ends the thread.
  void close();

 private:
  using Clock = std::chrono::steady_clock;

  struct Flight {
    std::vector<ucc_coll_req_h> requests;
    Clock::time_point deadline;
    std::chrono::milliseconds timeout;
    Done done;
  };

  ucc_oob_coll_t out_of_band(int rank, int size);
  void connect(const ucc_oob_coll_t& oob, std::chrono::milliseconds timeout);
  void drive();
  bool land();
  void fail(const std::string& reason);

  Exchange exchange_;
  std::exception_ptr exchange_error_;
  ucc_lib_h library_ = nullptr;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;

  std::mutex mutex_;  // Guards every call into UCC, and all below.
  std::condition_variable wake_;
  std::list<Flight> flights_;
  Clock::time_point last_event_;
  std::string failure_;
  bool closed_ = false;
  std::thread driver_;
};

}  // namespace everyrank_ucc
