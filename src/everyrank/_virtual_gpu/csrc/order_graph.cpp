// CUDA graphs. A capture keeps the work of its streams as nodes, and a replay launches those again, so that they are
// checked and ordered like any other work.
#include "order_state.h"

#include <thread>

#include "device.h"

namespace everyrank::order {

// How many nodes of each captured stream come before some point.
using Reach = std::map<const Timeline*, size_t>;

// An event that was recorded during a capture.
struct Mark {
  uint64_t capture;
  Reach reach;
  Event replayed;
};

struct Graph {
  // graphs.py numbers them in this order.
  enum Mode { global, thread_local_, relaxed };
  struct Node {
    const Timeline* timeline;
    Replay replay;
    const char* name = nullptr;  // The rest is of work alone, and not of events.
    Site site;
    std::shared_ptr<Hold> hold;
  };

  uint64_t number, pool;
  Mode mode;
  const Timeline* origin;
  std::thread::id thread = std::this_thread::get_id();
  bool invalid = false;
  std::map<Timeline*, Reach> streams;
  std::vector<Node> nodes;
  std::vector<std::function<void()>> at_end;
  Event last_replay;
};

namespace {

// races.py knows that the streams from here on are branches of a graph.
constexpr int64_t kFirstBranch = int64_t{1} << 40;

constexpr const char* kInvalid = "operation failed due to a previous error during capture";

[[noreturn]] void spoil(Graph& graph, const char* error, const char* why) {
  graph.invalid = true;
  TORCH_CHECK(false, "CUDA error: ", error, "\n", why);
}

Graph* capture_of(const Event& event) {
  for (Graph* graph : checker().captures) {
    if (event.mark && event.mark->capture == graph->number) return graph;
  }
  return nullptr;
}

void refuse_if_unsafe() {
  for (Graph* graph : checker().captures) {
    if (graph->mode == Graph::global ||
        (graph->mode == Graph::thread_local_ && graph->thread == std::this_thread::get_id()))
      spoil(*graph, "operation not permitted when stream is capturing",
            "While a graph is captured, its capture_error_mode forbids waiting for other work, or asking about it.");
  }
}

// Returns whether all streams had been joined.
bool stop(Graph& graph) {
  Lock lock(checker().mutex);
  if (!checker().captures.erase(&graph)) return true;
  Reach& joined = graph.streams[const_cast<Timeline*>(graph.origin)];
  bool all_joined = true;
  for (auto& [timeline, reach] : graph.streams) {
    timeline->capture = nullptr;
    all_joined &= joined[timeline] == reach[timeline];
  }
  lock.unlock();
  for (const auto& action : graph.at_end) action();
  return all_joined;
}

// The graph has only the address of a tensor that was made before its capture.
void report_freed_inputs(const Graph::Node& node, const Party& replay) {
  std::vector<Race> races;
  Lock lock(checker().mutex);
  for (const auto& block : node.hold->blocks) {
    if (block->release && block->owner && !block->in_graph)
      races.push_back({Race::freed_under_graph, {.name = node.name, .site = node.site}, replay, block->freed});
  }
  lock.unlock();
  for (const Race& race : races) announce(race);
}

}  // namespace

bool capture_record(Event& event, Timeline& timeline) {
  Graph* graph = timeline.capture;
  if (!graph) return false;
  event = {{}, std::make_shared<Mark>(Mark{graph->number, graph->streams[&timeline]})};
  graph->nodes.push_back(
      {&timeline, [mark = event.mark](c10::Stream stream, const Site&) { record_event(&mark->replayed, stream); }});
  return true;
}

bool capture_wait(const Event& event, Timeline& waiter) {
  Graph* graph = capture_of(event);
  if (!graph) {
    bool unfinished = std::any_of(event.clock.stamps.begin(), event.clock.stamps.end(),
                                  [&](Timestamp stamp) { return !waiter.clock.covers(stamp); });
    if (waiter.capture && unfinished)
      spoil(*waiter.capture, "dependency created on uncaptured work in another stream",
            "A stream that is being captured can wait only for work of the same capture.");
    return waiter.capture;
  }
  if (waiter.id == 0)
    spoil(*graph, "operation would make the legacy stream depend on a capturing blocking stream",
          "The default stream cannot join a capture. Autograd uses it for what first ran there, so warm up on a side "
          "stream, and keep no loss from before.");
  if (waiter.capture && waiter.capture != graph)
    spoil(*graph, "operation would result in a merge of separate capture sequences", "Two captures are under way.");
  waiter.capture = graph;
  for (auto [timeline, count] : event.mark->reach) {
    size_t& own = graph->streams[&waiter][timeline];
    own = std::max(own, count);
  }
  graph->streams.try_emplace(&waiter);
  graph->nodes.push_back(
      {&waiter, [mark = event.mark](c10::Stream stream, const Site&) { wait_event(&mark->replayed, stream); }});
  return true;
}

void refuse_if_captured(const Event& event) {
  if (Graph* graph = capture_of(event))
    spoil(*graph, "operation not permitted on an event last recorded in a capturing stream",
          "Captured work does not run until it is replayed, so the host cannot wait for it.");
  refuse_if_unsafe();
}

void refuse_if_captured(const Timeline& timeline) {
  if (timeline.capture)
    spoil(*timeline.capture, "operation not permitted when stream is capturing",
          "The host waits for the GPU here, as for item(), a copy to the CPU or a shape that depends on values.");
  refuse_if_unsafe();
}

uint64_t capture_pool(c10::Stream stream) {
  Lock lock(checker().mutex);
  Graph* graph = checker().captures.empty() ? nullptr : timeline_of(stream).capture;
  return graph ? graph->pool : 0;
}

bool record(c10::Stream stream, const char* name, const Touches& touches, Replay replay) {
  if (!capture_pool(stream)) return false;
  Site site = current_site();
  Lock lock(checker().mutex);
  Timeline& timeline = timeline_of(stream);
  Graph& graph = *timeline.capture;
  TORCH_CHECK(!graph.invalid, "CUDA error: ", kInvalid);
  graph.streams[&timeline][&timeline]++;
  graph.nodes.push_back({&timeline, std::move(replay), name, site, std::make_shared<Hold>(touches)});
  return true;
}

void at_end_of_capture(c10::Stream stream, std::function<void()> action) {
  Lock lock(checker().mutex);
  timeline_of(stream).capture->at_end.push_back(std::move(action));
}

EVERYRANK_EXPORT int everyrank_is_capturing() { return capture_pool(current_stream(c10::kCUDA)) != 0; }

// On the current stream.
EVERYRANK_EXPORT Graph* everyrank_begin_capture(int64_t pool, int mode) {
  static uint64_t captures = 0;
  Lock lock(checker().mutex);
  Timeline& timeline = timeline_of(current_stream(c10::kCUDA));
  Graph* graph = timeline.capture = new Graph{++captures, uint64_t(pool), Graph::Mode(mode), &timeline};
  graph->streams.try_emplace(&timeline);
  checker().captures.insert(graph);
  return graph;
}

// Returns how much work it has.
EVERYRANK_EXPORT int everyrank_end_capture(Graph* graph) {
  raising_in_python([&] {
    bool joined = stop(*graph);
    TORCH_CHECK(!graph->invalid, "CUDA error: ", kInvalid);
    TORCH_CHECK(joined, "CUDA error: capturing stream has unjoined work\nThe stream that began the capture must wait "
                        "for each stream that it forked, and for each asynchronous collective.");
  });
  return std::count_if(graph->nodes.begin(), graph->nodes.end(), [](const Graph::Node& node) { return node.name; });
}

EVERYRANK_EXPORT void everyrank_delete_graph(Graph* graph) {
  stop(*graph);
  delete graph;
}

void replay(Graph& graph) {
  c10::Stream current = current_stream(c10::Device(c10::kCUDA, graph.origin->device));
  Party party{"replay", false, current.device_index(), current.id(), current_site()};
  // CUDA runs the replays of one graph in turn.
  wait_event(&graph.last_replay, current);
  for (const Graph::Node& node : graph.nodes) {
    c10::Device device(c10::kCUDA, node.timeline->device);
    c10::Stream branch(c10::Stream::UNSAFE, device, kFirstBranch + node.timeline->id);
    if (node.hold) report_freed_inputs(node, party);
    // A report shows the line of the replay, and below it the line that was captured.
    node.replay(node.timeline == graph.origin ? current : branch, {party.site.user, node.site.user});
  }
  record_event(&graph.last_replay, current);
}

}  // namespace everyrank::order
