// The simulated machine, behind both the runtime's functions and the driver's.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

#include "host/streams.h"
#include "interpreter/grid.h"

namespace simulator {

constexpr const char* kDeviceName = "Simulated GPU";
constexpr size_t kDeviceBytes = size_t{8} << 30;

// Tests change these through opgraft/testing/simulator.py.
struct Settings {
  int architecture = 90;
  int multiprocessors = 3;  // few, so that small tests reach persistent loops and large tiles
  int driver_version = 13000;
  int backwards = 0;
  // Launches and fills are recorded, and not run. That holds for the kernels of other libraries
  // too, and whatever the simulator lacks does nothing.
  int dry_run = 0;
};

// What has happened since a test last asked.
struct Record {
  struct Launched {
    std::string kernel;
    uint32_t blocks;
    bool on_default_stream;
  };

  std::vector<std::string> faults;
  std::map<std::string, int64_t> calls;
  std::vector<Launched> launches;
  InstructionCounts instructions;
  int64_t in_busiest_blocks = 0;
};

// An error that a correct host may meet, unlike a fault.
struct Refusal {
  cudaError_t code;
};

struct Event {
  Point point;
  std::shared_ptr<double> milliseconds;  // the host's clock when the stream got there
};

// What CUDA keeps for each of the host's threads.
struct ThreadState {
  // The runtime makes the first device's context current when it needs one.
  int& device() { return contexts.empty() ? contexts.emplace_back(0) : contexts.back(); }

  std::vector<int> contexts;  // by device
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
};

ThreadState& this_thread();

class Machine {
 public:
  void report(const std::string& fault);
  // Work whose fault is reported, and then fails the next wait.
  Work checked(Work work);

  Streams::Pointer stream(void* handle) { return streams.find(handle, this_thread().device()); }
  void wait(const Point& point);
  void wait_for_stream(void* handle) { wait(streams.mark(stream(handle))); }
  void wait_for_device(int device);
  void record_event(Event& event, void* stream);

  void* allocate(size_t size);
  void release(void* address);
  bool is_pinned(const void* address) const;
  void copy(void* to, const void* from, size_t size, cudaMemcpyKind kind, void* stream, bool async);
  void fill(void* to, int value, size_t size, void* stream);

  std::recursive_mutex mutex;
  Settings settings;
  Record record;
  std::string last_fault;
  DeviceMemory memory;
  std::map<const char*, size_t> pinned;
  Streams streams;

 private:
  void refuse_after_a_fault();

  bool failed_ = false;
};

Machine& machine();

int valid_device(int device);
cudaDeviceProp device_properties();
int device_attribute(cudaDeviceAttr attribute);

// Runs the body of one of CUDA's functions, and gives its status.
cudaError_t serve(const char* name, const std::function<void(Machine&)>& body);
// The same for the runtime's, which also remembers its last error.
cudaError_t serve_runtime(const char* name, const std::function<void(Machine&)>& body);

}  // namespace simulator
