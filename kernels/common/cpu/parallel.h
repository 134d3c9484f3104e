// Work split over the host's threads. Tasks must not throw.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/portable.h"
#include "core/call.h"

namespace opgraft {

// What one task of a memory-bound kernel should move: enough to hide handing it out.
inline constexpr int64_t kTaskBytes = 128 * 1024;

// Calls fn(i) for each i below count.
template <class Fn>
void parallel_for(const Call& call, int64_t count, Fn fn) {
  if (count <= 1 || !call.threads.run) {
    for (int64_t i = 0; i < count; ++i) fn(i);
    return;
  }
  const auto task = [](void* state, size_t i) {
    (*static_cast<Fn*>(state))(static_cast<int64_t>(i));
  };
  call.threads.run(call.threads.host, count, task, &fn);
}

// Calls fn(first, last) on ranges that cover `count` items of `item_bytes` each.
template <class Fn>
void parallel_ranges(const Call& call, int64_t count, int64_t item_bytes, Fn fn) {
  const int64_t grain = ceil_div(kTaskBytes, std::max<int64_t>(item_bytes, 1));
  parallel_for(call, ceil_div(count, grain),
               [&](int64_t task) { fn(task * grain, std::min(count, (task + 1) * grain)); });
}

// Cuts rows x length items into tasks, however few the rows, and calls fn(row, first, last).
template <class Fn>
void parallel_rows(const Call& call, int64_t rows, int64_t length, int64_t item_bytes, Fn fn) {
  parallel_ranges(call, rows * length, item_bytes, [&](int64_t first, int64_t last) {
    for (int64_t row = first / length; row * length < last; ++row) {
      fn(row, std::max<int64_t>(first - row * length, 0), std::min(last - row * length, length));
    }
  });
}

inline void fill_zeros(const Call& call, void* data, int64_t bytes) {
  parallel_ranges(call, bytes, 1, [=](int64_t first, int64_t last) {
    std::memset(static_cast<char*>(data) + first, 0, last - first);
  });
}

}  // namespace opgraft
