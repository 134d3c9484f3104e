// The core library: the private C interface that Python calls through ctypes.
// Each function returns 0, or a Fault whose message opgraft_last_error gives.
#include <atomic>
#include <memory>

#include "core/c_api/json.h"
#include "core/call.h"
#include "core/registry.h"

#ifdef OPGRAFT_WITH_CUDA
#include "common/cuda/runtime.h"
#endif

namespace opgraft {
namespace {

thread_local std::string last_error;

template <class Fn>
int guarded(Fn fn) noexcept {
  try {
    fn();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    const auto* ours = dynamic_cast<const Error*>(&error);
    return static_cast<int>(ours ? ours->fault : Fault::kRuntime);
  }
}

struct Plan {
  std::string json;
  std::optional<Problem> problem;  // empty while a dimension is unknown
};

// The host's OpenMP threads. Threads of our own would compete with its spinning ones.
struct OpenMp {
  void (*gomp_parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  size_t size;
};

void run_on_openmp(const void* host, size_t count, Threads::Task task, void* state) {
  struct Queue {
    size_t count;
    Threads::Task task;
    void* state;
    std::atomic<size_t> next;
  } queue{count, task, state, {0}};
  const auto drain = [](void* pointer) {
    Queue& work = *static_cast<Queue*>(pointer);
    for (size_t i; (i = work.next++) < work.count;) work.task(work.state, i);
  };
  const OpenMp& openmp = *static_cast<const OpenMp*>(host);
  openmp.gomp_parallel(drain, &queue, static_cast<unsigned>(openmp.size), 0);
}

// Packed by Python into one buffer, as ctypes pays for every argument.
struct Launch {
  const Plan* plan;
  int64_t device;  // a CUDA ordinal, or -1 for the CPU
  void* stream;
  int64_t tf32;
  OpenMp openmp;
  void* workspace;
  // The input pointers follow, then the output pointers.
};

}  // namespace
}  // namespace opgraft

using namespace opgraft;

#pragma GCC visibility push(default)
extern "C" {

const char* opgraft_last_error() { return last_error.c_str(); }

int opgraft_describe(const char** json) {
  return guarded([&] {
    static const std::string text = describe_library();
    *json = text.c_str();
  });
}

// `tensors` holds, for each input, its dtype, its rank and then its dimensions. `numbers` holds,
// for each attribute, how many values it has and then those.
int opgraft_plan(int op_index, const int64_t* tensors, int tensor_count, const double* numbers,
                 int cuda, void** handle, const char** json) {
  return guarded([&] {
    const Op& op = registry().at(op_index);
    std::vector<Numbers> values(op.attrs.size());
    for (Numbers& each : values) {
      each.assign(numbers + 1, numbers + 1 + static_cast<size_t>(numbers[0]));
      numbers += 1 + each.size();
    }
    const Attrs attrs(op, std::move(values));
    std::vector<Spec> specs;
    std::vector<DType> types;
    std::vector<std::optional<Extents>> extents;
    bool known = true;
    for (int i = 0; i < tensor_count; ++i, tensors += 2 + tensors[1]) {
      const Spec& spec = specs.emplace_back(
          Spec{static_cast<DType>(tensors[0]), {tensors + 2, tensors + 2 + tensors[1]}});
      types.push_back(spec.dtype);
      extents.push_back(spec.dtype == DType::kAbsent ? std::nullopt : std::optional(spec.dims));
      for (int64_t extent : spec.dims) known &= extent != kUnknown;
    }
    const std::vector<DType> outputs = output_types(op, types);
    auto plan = std::make_unique<Plan>();
    if (known) plan->problem = Problem::checked(op, attrs, specs);
    const size_t workspace =
        known ? plan->problem->workspace(cuda ? Device::kCuda : Device::kCpu) : 0;
    plan->json = describe_plan(Shapes(op, attrs, extents), outputs, workspace);
    *json = plan->json.c_str();
    *handle = plan.release();
  });
}

void opgraft_release(void* handle) { delete static_cast<Plan*>(handle); }

int opgraft_launch(const void* packed) {
  return guarded([&] {
    const Launch& launch = *static_cast<const Launch*>(packed);
    const Problem& problem = launch.plan->problem.value();
    void* const* pointers = reinterpret_cast<void* const*>(&launch + 1);
    Call call{problem,          pointers,      pointers + problem.in.size(),
              launch.workspace, launch.stream, launch.tf32 != 0};
    if (launch.device < 0) {
      if (launch.openmp.gomp_parallel && launch.openmp.size > 1)
        call.threads = {run_on_openmp, &launch.openmp};
      return run(call, Device::kCpu);
    }
#ifdef OPGRAFT_WITH_CUDA
    const cuda::DeviceScope scope(static_cast<int>(launch.device));
#endif
    run(call, Device::kCuda);
  });
}

}  // extern "C"
#pragma GCC visibility pop
