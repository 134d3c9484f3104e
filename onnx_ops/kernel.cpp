// Runs one node, on the provider's threads or stream and with its allocator.
#include "api.h"

namespace opgraft::ort {
namespace {

// The CUDA provider's use_tf32 option, from cuda_resource.h, which not every package ships.
constexpr int kCudaResourceVersion = 3, kUseTf32Resource = 10011;

struct Node {
  const CustomOp& custom;
  Attrs attrs;
  bool packed;
};

struct Pool {
  Api api;
  const OrtKernelContext* context;
};

void run_on_pool(const void* host, size_t count, Threads::Task task, void* state) {
  const Pool& pool = *static_cast<const Pool*>(host);
  pool.api.check(pool.api->KernelContext_ParallelFor(pool.context, task, count, 0, state));
}

// A CUDA scratch buffer is tied to the node's stream, and the arena lends it to another stream only
// after waiting for this one. So it may go back as soon as the kernels are queued.
class Scratch {
 public:
  Scratch(const CustomOp& custom, const OrtKernelContext* context, const OrtValue* beside,
          size_t bytes)
      : allocator_(nullptr, custom.api->ReleaseAllocator) {
    if (bytes == 0) return;
    const Api& api = custom.api;
    const OrtMemoryInfo* memory = nullptr;
    OrtAllocator* allocator = nullptr;
    api.check(api->GetTensorMemoryInfo(beside, &memory));
    api.check(api->KernelContext_GetAllocator(context, memory, &allocator));
    allocator_.reset(allocator);
    api.check(custom.device == Device::kCuda
                  ? api->KernelContext_GetScratchBuffer(context, memory, bytes, &data_)
                  : api->AllocatorAlloc(allocator, bytes, &data_));
    if (!data_)
      fail(Fault::kRuntime, custom.op->name, ": cannot allocate ", bytes, " bytes of scratch");
  }
  ~Scratch() {
    if (data_) allocator_->Free(allocator_.get(), data_);
  }

  void* data() const { return data_; }

 private:
  Owned<OrtAllocator> allocator_;
  void* data_ = nullptr;
};

struct NodeAttributes {
  bool read(const char* name, bool list, std::vector<float>& items) const {
    return list ? read_list(api->KernelInfoGetAttributeArray_float, name, items)
                : api.succeeded(api->KernelInfoGetAttribute_float(info, name, items.data()));
  }

  bool read(const char* name, bool list, std::vector<int64_t>& items) const {
    return list ? read_list(api->KernelInfoGetAttributeArray_int64, name, items)
                : api.succeeded(api->KernelInfoGetAttribute_int64(info, name, items.data()));
  }

  template <class Get, class T>
  bool read_list(Get get, const char* name, std::vector<T>& items) const {
    size_t length = 0;
    if (!api.succeeded(get(info, name, nullptr, &length))) return false;
    items.resize(length);
    return api.succeeded(get(info, name, items.data(), &length));
  }

  // A failed read does not say whether the attribute is absent, or has another type.
  bool has(const char* name) const {
    std::vector<float> reals(1);
    std::vector<int64_t> integers(1);
    size_t size = 0;
    return read(name, false, reals) || read(name, false, integers) || read(name, true, reals) ||
           read(name, true, integers) ||
           api.succeeded(api->KernelInfoGetAttribute_string(info, name, nullptr, &size));
  }

  Api api;
  const OrtKernelInfo* info;
};

void* data_of(const Api& api, const OrtValue* value) {
  void* data = nullptr;
  api.check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return data;
}

void run_node(const Node& node, OrtKernelContext* context) {
  const CustomOp& custom = node.custom;
  const Api& api = custom.api;
  std::vector<Spec> specs;
  std::vector<void*> inputs, outputs;
  size_t count = 0;
  api.check(api->KernelContext_GetInputCount(context, &count));
  for (size_t i = 0; i < count; ++i) {
    const OrtValue* value = nullptr;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    api.check(api->KernelContext_GetInput(context, i, &value));
    require(value, custom.op->name, ": expected the node to have an input ",
            custom.op->input(i).name);
    api.check(api->GetTensorTypeAndShape(value, &info));
    const Owned<OrtTensorTypeAndShapeInfo> owned(info, api->ReleaseTensorTypeAndShapeInfo);
    ONNXTensorElementDataType type;
    api.check(api->GetTensorElementType(info, &type));
    specs.push_back({static_cast<DType>(type), api.extents(info)});
    inputs.push_back(data_of(api, value));
  }
  const Problem problem = Problem::checked(*custom.op, node.attrs, std::move(specs));
  OrtValue* output = nullptr;
  for (const Spec& spec : problem.out) {
    api.check(api->KernelContext_GetOutput(context, outputs.size(), spec.dims.data(),
                                           spec.dims.size(), &output));
    outputs.push_back(data_of(api, output));
  }

  const Scratch scratch(custom, context, output, problem.workspace(custom.device));
  const Pool pool{api, context};
  Call call{problem, inputs.data(), outputs.data(), scratch.data()};
  if (custom.device == Device::kCuda) {
    void* tf32 = nullptr;  // the provider returns the flag in the pointer's bits
    api.check(api->KernelContext_GetGPUComputeStream(context, &call.stream));
    api.check(
        api->KernelContext_GetResource(context, kCudaResourceVersion, kUseTf32Resource, &tf32));
    call.tf32 = tf32 != nullptr;
    call.packed = node.packed;
  } else {
    call.threads = {run_on_pool, &pool};
  }
  run(call, custom.device);
}

}  // namespace

OrtStatus* create_kernel(const OrtCustomOp* base, const OrtApi*, const OrtKernelInfo* info,
                         void** kernel) {
  const CustomOp& custom = *static_cast<const CustomOp*>(base);
  const Api& api = custom.api;
  const NodeAttributes node{api, info};
  const auto has = [&](const Attr& attr) { return node.has(attr.name); };
  const auto read = [&](const Attr& attr, auto& items) {
    return node.read(attr.name, attr.is_list(), items);
  };
  return api.guarded([&] {
    const bool packed = node.has("packed");
    require(!packed || custom.device == Device::kCuda, custom.op->name,
            ": only the CUDA kernel reads packed weights");
    *kernel = new Node{custom, read_attrs(*custom.op, has, read), packed};
  });
}

OrtStatus* compute(void* kernel, OrtKernelContext* context) {
  const Node& node = *static_cast<const Node*>(kernel);
  return node.custom.api.guarded([&] { run_node(node, context); });
}

void destroy_kernel(void* kernel) { delete static_cast<Node*>(kernel); }

}  // namespace opgraft::ort
