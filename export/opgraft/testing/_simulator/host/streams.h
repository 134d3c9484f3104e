// Streams run as late as CUDA allows: only when something waits for them. So work that should have
// been waited for, and was not, has never run.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace simulator {

constexpr int kDevices = 2;

using Work = std::function<void()>;

struct Graph {
  std::vector<Work> work;
};

struct Stream {
  int device;
  bool blocking;  // whether it is ordered with the default stream
  std::deque<Work> queue = {};
  uint64_t queued = 0, finished = 0;
  std::shared_ptr<Graph> capture = {};
};

// The work that a stream had been given at some moment, as an event records it.
struct Point {
  void wait() const;

  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  std::shared_ptr<Graph> capture;
};

class Streams {
 public:
  using Pointer = std::shared_ptr<Stream>;

  Streams();

  void* create(int device, bool blocking);
  void destroy(void* handle);
  // The default stream's handles mean that of `device`.
  Pointer find(void* handle, int device) const;
  bool is_default(const Pointer& stream) const { return stream == defaults_[stream->device]; }

  void queue(const Pointer& stream, Work work);
  Point mark(const Pointer& stream);
  void queue_wait(const Pointer& stream, const Point& point);
  void synchronise(const Pointer& stream);
  void synchronise_device(int device);

  void begin_capture(const Pointer& stream);
  Graph end_capture(const Pointer& stream);
  bool capturing() const;

 private:
  std::map<void*, Pointer> all_;
  Pointer defaults_[kDevices];
};

}  // namespace simulator
