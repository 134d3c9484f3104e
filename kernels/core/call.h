// A checked problem, and one launch of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/op.h"
#include "core/shapes.h"

namespace opgraft {

// A tensor without its data, which is always dense and row-major.
struct Spec {
  DType dtype = DType::kAbsent;
  Extents dims;

  int64_t operator[](size_t axis) const { return dims[axis]; }
  // The product of the dimensions in [first, last).
  int64_t count(size_t first = 0, size_t last = INT32_MAX) const {
    int64_t product = 1;
    for (size_t i = first; i < last && i < dims.size(); ++i) product *= dims[i];
    return product;
  }
  size_t bytes() const { return count() * size_of(dtype); }
};

struct Problem {
  const Op* op;
  Attrs attrs;
  std::vector<Spec> in, out;

  // Checks dtypes and shapes, and works out the outputs.
  static Problem checked(const Op& op, const Attrs& attrs, std::vector<Spec> inputs);
  size_t workspace(Device device) const;
  DType data_type() const { return in[op->data_input()].dtype; }
};

// The host's threads. run(host, count, task, state) calls task(state, i) for each i below count.
struct Threads {
  using Task = void (*)(void* state, size_t index);
  void (*run)(const void* host, size_t count, Task task, void* state) = nullptr;
  const void* host = nullptr;
};

// Kernels never allocate, synchronise or read device memory from the host.
struct Call {
  const Problem& problem;
  const void* const* inputs;  // null where absent
  void* const* outputs;
  void* workspace = nullptr;  // any alignment: see Workspace
  void* stream = nullptr;
  bool tf32 = false;  // whether fp32 products may round their operands to TF32
  Threads threads = {};
  // Whether the elements of the input that `packs` lie in the order [O, kh, kw, C], whatever its
  // shape says. A loader arranges a constant so once, and spares every call that work. CUDA only.
  bool packed = false;

  template <class T>
  const T* in(int index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <class T>
  T* out(int index) const {
    return static_cast<T*>(outputs[index]);
  }
};

// Launches the kernel, unless every output is empty.
void run(const Call& call, Device device);

// The widest of "avx512", "avx2" and "baseline" that the processor and OPGRAFT_CPU allow.
const char* cpu_instruction_set();

// Carves aligned arrays from a workspace. With a null base it only measures.
class Workspace {
 public:
  explicit Workspace(void* base = nullptr)
      : base_(reinterpret_cast<uintptr_t>(base)), end_(base_) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t start = (end_ + kAlignment - 1) / kAlignment * kAlignment;
    end_ = start + count * sizeof(T);
    return reinterpret_cast<T*>(start);
  }
  // Includes room to align any base.
  size_t bytes() const { return end_ - base_ + kAlignment - 1; }

 private:
  static constexpr size_t kAlignment = 128;
  uintptr_t base_, end_;
};

}  // namespace opgraft
