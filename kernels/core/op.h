// The operator descriptor: all that the PyTorch, ONNX Runtime and TensorRT adapters know of an op.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/dtype.h"

namespace opgraft {

struct Call;
struct Problem;
class Shapes;

// The ONNX domain and the TensorRT plugin namespace.
inline constexpr const char* kDomain = "ai.opgraft";

enum class Device { kCpu, kCuda };

// Tensors with one role share one dtype. An operator's first input is always kData.
enum class Role {
  kData,   // float32, float16 or bfloat16; float64 in PyTorch on CPU
  kReal,   // the wide type or the data's own: parameters and coordinates
  kWide,   // float32, or float64 beside float64 data
  kIndex,  // int32 or int64
  kLong,   // int64: indices and counts that an operator gives
  kMask,   // int32; bool in PyTorch (TensorRT plugins take no bool)
};

struct Arg {
  const char* name;
  Role role;
  const char* doc;
  // Makes an input optional in PyTorch. ONNX nodes get a tensor filled with this value.
  std::optional<double> when_absent = std::nullopt;
};

enum class AttrType { kInt, kFloat, kInts };

inline constexpr double kMaxIntAttr = 1 << 30;

// Attributes have no defaults: every node carries every one.
struct Attr {
  const char* name;
  AttrType type;
  const char* doc;
  double min, max;
  int length = 1;
};

// "an integer", "a float" or "a list of 2 integers", for messages.
std::string describe_type(const Attr& attr);

// Where kernels="auto" runs the function body instead, because the runtime does better with it.
enum class Prefer {
  kKernel,
  kBodyWhenFusable,  // pointwise: always in TensorRT, and after a convolution in ONNX Runtime
};

using Kernel = void (*)(const Call&);

struct Kernels {
  Kernel baseline, avx2, avx512, cuda;
};

struct Op {
  const char* name;
  const char* onnx_type;  // null for an operator that only PyTorch calls
  int version;
  const char* doc;
  std::vector<Arg> inputs;
  std::vector<Arg> outputs;
  std::vector<Attr> attrs;
  // Checks the input shapes and gives the output shapes.
  void (*shapes)(Shapes&);
  // Bytes of scratch, or null. On CUDA it must not shrink when a dimension grows, and must not
  // assume that the shapes agree: TensorRT sizes it once, from each tensor's largest shape.
  size_t (*workspace)(const Problem&, Device);
  Kernels kernels;
  Prefer prefer = Prefer::kKernel;
};

// Every operator, in the order of core/registry.cpp.
const std::vector<Op>& registry();

// One dtype for each input, then each output.
using Signature = std::vector<DType>;

// The dtype combinations that ONNX nodes and TensorRT plugins take.
std::vector<Signature> graph_signatures(const Op& op);

// Checks the input dtypes and gives the output dtypes.
std::vector<DType> output_types(const Op& op, const std::vector<DType>& inputs);

struct HeightWidth {
  int64_t h, w;
};

// Attribute values, flattened in the descriptor's order and checked against its ranges.
class Attrs {
 public:
  Attrs(const Op& op, std::vector<double> values);

  double real(std::string_view name) const { return *find(name); }
  int64_t integer(std::string_view name) const { return static_cast<int64_t>(*find(name)); }
  // The index-th (height, width) pair of a list.
  HeightWidth pair(std::string_view name, int index = 0) const;
  const std::vector<double>& values() const { return values_; }

 private:
  const double* find(std::string_view name) const;

  const Op* op_;
  std::vector<double> values_;
};

}  // namespace opgraft

// cpu.cpp is compiled once for each instruction set, into the namespace of that name.
#define OPGRAFT_DECLARE_KERNEL(space, name) \
  namespace space {                         \
  void name(const Call&);                   \
  }
#define OPGRAFT_DECLARE_KERNELS(name)    \
  OPGRAFT_DECLARE_KERNEL(baseline, name) \
  OPGRAFT_DECLARE_KERNEL(avx2, name)     \
  OPGRAFT_DECLARE_KERNEL(avx512, name)   \
  OPGRAFT_DECLARE_KERNEL(cuda, name)

#ifdef OPGRAFT_WITH_X86
#define OPGRAFT_IF_X86(kernel) kernel
#else
#define OPGRAFT_IF_X86(kernel) nullptr
#endif
#ifdef OPGRAFT_WITH_CUDA
#define OPGRAFT_IF_CUDA(kernel) kernel
#else
#define OPGRAFT_IF_CUDA(kernel) nullptr
#endif
#define OPGRAFT_KERNELS(name)                                                 \
  Kernels {                                                                   \
    baseline::name, OPGRAFT_IF_X86(avx2::name), OPGRAFT_IF_X86(avx512::name), \
        OPGRAFT_IF_CUDA(cuda::name)                                           \
  }
