// What the simulator throws when a kernel or a host does something wrong, or something it lacks.
#pragma once

#include <sstream>
#include <stdexcept>
#include <utility>

namespace simulator {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  throw Fault(join(parts...));
}

template <class... Parts>
[[noreturn]] void lacks(Parts... parts) {
  fail("the simulator lacks ", parts...);
}

}  // namespace simulator
