#include "host/streams.h"

#include <algorithm>

#include "interpreter/fault.h"

namespace simulator {
namespace {

constexpr uintptr_t kLastDefaultHandle = 2;  // null, cudaStreamLegacy and cudaStreamPerThread

void append(Stream& stream, Work work) {
  stream.queue.push_back(std::move(work));
  ++stream.queued;
}

void follow(Stream& later, const Streams::Pointer& earlier) {
  if (earlier->capture) fail("the default stream was used while a blocking stream was captured");
  if (!earlier->queue.empty())
    append(later, [point = Point{earlier, earlier->queued, {}}] { point.wait(); });
}

}  // namespace

void Point::wait() const {
  if (capture) fail("a wait for work that is being captured");
  while (stream && stream->finished < position) {
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    work();
    ++stream->finished;
  }
}

Streams::Streams() {
  for (int device = 0; device < kDevices; ++device)
    defaults_[device] = all_.at(create(device, true));
}

void* Streams::create(int device, bool blocking) {
  const auto stream = std::make_shared<Stream>(Stream{device, blocking});
  all_[stream.get()] = stream;
  return stream.get();
}

void Streams::destroy(void* handle) {
  const Pointer stream = find(handle, 0);
  if (is_default(stream)) fail("the default stream cannot be destroyed");
  synchronise(stream);
  all_.erase(handle);
}

Streams::Pointer Streams::find(void* handle, int device) const {
  if (reinterpret_cast<uintptr_t>(handle) <= kLastDefaultHandle) return defaults_[device];
  const auto found = all_.find(handle);
  if (found == all_.end()) fail("an unknown or destroyed stream, ", handle);
  return found->second;
}

void Streams::queue(const Pointer& stream, Work work) {
  if (stream->capture) return stream->capture->work.push_back(std::move(work));
  if (is_default(stream)) {
    for (const auto& [handle, other] : all_) {
      if (other != stream && other->blocking && other->device == stream->device)
        follow(*stream, other);
    }
  } else if (stream->blocking) {
    follow(*stream, defaults_[stream->device]);
  }
  append(*stream, std::move(work));
}

Point Streams::mark(const Pointer& stream) {
  if (!stream->capture) queue(stream, [] {});
  return {stream, stream->queued, stream->capture};
}

void Streams::queue_wait(const Pointer& stream, const Point& point) {
  if (point.capture && point.capture == point.stream->capture) {
    stream->capture = point.capture;  // it joins the capture
  } else if (!point.capture) {
    queue(stream, [point] { point.wait(); });
  }
}

void Streams::synchronise(const Pointer& stream) { mark(stream).wait(); }

void Streams::synchronise_device(int device) {
  for (const auto& [handle, stream] : all_) {
    if (stream->device == device) Point{stream, stream->queued, stream->capture}.wait();
  }
}

void Streams::begin_capture(const Pointer& stream) {
  if (is_default(stream)) fail("the default stream cannot be captured");
  stream->capture = std::make_shared<Graph>();
}

Graph Streams::end_capture(const Pointer& stream) {
  const std::shared_ptr<Graph> graph = stream->capture;
  if (!graph) fail("the stream is not being captured");
  for (const auto& [handle, each] : all_) {
    if (each->capture == graph) each->capture = nullptr;
  }
  return std::move(*graph);
}

bool Streams::capturing() const {
  return std::ranges::any_of(all_, [](const auto& each) { return bool(each.second->capture); });
}

}  // namespace simulator
