// A stack of its own that can be left and resumed, with AddressSanitizer told of each switch.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // `entry` starts at the first resume(), and never returns.
  explicit Fiber(void (*entry)());

  void resume();
  // Called on the fiber: goes back to whoever resumed it.
  void yield();

 private:
  static void start();

  void (*entry_)();
  char* stack_;
  void* pointer_;
};

}  // namespace emulator
