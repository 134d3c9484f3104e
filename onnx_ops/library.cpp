// The ONNX Runtime library: registers every operator, for each provider and combination of dtypes.
#include <map>
#include <mutex>

#include "api.h"

namespace opgraft::ort {
namespace {

const CustomOp& self(const OrtCustomOp* base) { return *static_cast<const CustomOp*>(base); }

CustomOp* new_custom_op(Api api, const Op& op, const std::string& node_type, const Signature& types,
                        Device device) {
  using Base = const OrtCustomOp*;
  auto* custom = new CustomOp{{}, api, &op, node_type, types, device};
  custom->version = kApiVersion;
  custom->GetName = [](Base base) { return self(base).node_type.c_str(); };
  custom->GetExecutionProviderType = [](Base base) {
    return self(base).device == Device::kCuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  custom->GetStartVersion = [](Base) { return 1; };  // of the domain; see node_types
  custom->GetInputTypeCount = [](Base base) { return self(base).op->inputs.size(); };
  custom->GetOutputTypeCount = [](Base base) { return self(base).op->outputs.size(); };
  custom->GetInputType = [](Base base, size_t i) {
    return static_cast<ONNXTensorElementDataType>(self(base).types[i]);
  };
  custom->GetOutputType = [](Base base, size_t i) {
    return base->GetInputType(base, self(base).op->inputs.size() + i);
  };
  custom->GetInputCharacteristic = [](Base base, size_t i) {
    return self(base).op->input(i).list ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_REQUIRED;
  };
  custom->GetVariadicInputMinArity = [](Base) { return 1; };
  custom->GetVariadicInputHomogeneity = [](Base) { return 1; };
  custom->GetOutputCharacteristic = [](Base, size_t) { return INPUT_OUTPUT_REQUIRED; };
  custom->GetInputMemoryType = [](Base, size_t) { return OrtMemTypeDefault; };
  custom->CreateKernelV2 = create_kernel;
  custom->KernelComputeV2 = compute;
  custom->KernelDestroy = destroy_kernel;
  custom->InferOutputShapeFn = infer_shapes;
  return custom;
}

// One for each ONNX Runtime in the process. Sessions borrow it, so it is never released.
OrtCustomOpDomain* domain_for(Api api) {
  static std::mutex mutex;
  static auto* domains = new std::map<const OrtApi*, OrtCustomOpDomain*>;
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = domains->find(api.table); found != domains->end()) return found->second;
  OrtCustomOpDomain* domain = nullptr;
  api.check(api->CreateCustomOpDomain(kDomain, &domain));
  for (const Op& op : registry()) {
    for (const std::string& node_type : node_types(op)) {
      for (const Signature& types : graph_signatures(op)) {
        const auto add = [&](Device device) {
          api.check(
              api->CustomOpDomain_Add(domain, new_custom_op(api, op, node_type, types, device)));
        };
        if (op.kernels.baseline) add(Device::kCpu);
        if (op.kernels.cuda) add(Device::kCuda);
      }
    }
  }
  return (*domains)[api.table] = domain;
}

}  // namespace
}  // namespace opgraft::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace opgraft::ort;
  const Api api{base->GetApi(kApiVersion)};
  if (!api.table) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "opgraft needs ONNX Runtime 1.24 or later");
  }
  return api.guarded([&] { api.check(api->AddCustomOpDomain(options, domain_for(api))); });
}
