#include "fiber.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

// Saves the callee-saved registers and the stack pointer, and continues on another stack. It stands
// in for swapcontext, which makes a system call on every switch.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .local switch_stack
switch_stack:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 * 1024;
constexpr int kSavedRegisters = 6;

Fiber* running;
void* host_pointer;
const void* host_stack;
size_t host_stack_bytes;

}  // namespace

Fiber::Fiber(void (*entry)())
    : entry_(entry),
      stack_(static_cast<char*>(
          mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  // As if start() had been called, and had then switched away.
  void** top = reinterpret_cast<void**>(stack_ + kStackBytes);
  top[-2] = reinterpret_cast<void*>(&start);
  pointer_ = top - 2 - kSavedRegisters;
}

void Fiber::start() {
  __sanitizer_finish_switch_fiber(nullptr, &host_stack, &host_stack_bytes);
  running->entry_();
}

void Fiber::resume() {
  void* fake_stack;
  running = this;
  __sanitizer_start_switch_fiber(&fake_stack, stack_, kStackBytes);
  switch_stack(&host_pointer, pointer_);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fiber::yield() {
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, host_stack, host_stack_bytes);
  switch_stack(&pointer_, host_pointer);
  __sanitizer_finish_switch_fiber(fake_stack, &host_stack, &host_stack_bytes);
}

}  // namespace emulator
