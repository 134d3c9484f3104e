// ONNX Runtime's C interface, as the host hands it over. The library links no ONNX Runtime.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>

#include "core/call.h"
#include "core/registry.h"

namespace opgraft::ort {

// The oldest interface with all that the adapter calls.
constexpr uint32_t kApiVersion = 20;

struct Api {
  const OrtApi* operator->() const { return table; }

  void check(OrtStatus* status) const {
    if (!status) return;
    const std::string message = table->GetErrorMessage(status);
    table->ReleaseStatus(status);
    fail(Fault::kRuntime, message);
  }

  // Whether a call worked, where failing is an answer.
  bool succeeded(OrtStatus* status) const {
    if (status) table->ReleaseStatus(status);
    return !status;
  }

  template <class Fn>
  OrtStatus* guarded(Fn fn) const noexcept {
    try {
      fn();
      return nullptr;
    } catch (const std::exception& error) {
      const auto* ours = dynamic_cast<const Error*>(&error);
      const bool input = ours && ours->fault != Fault::kRuntime;
      return table->CreateStatus(input ? ORT_INVALID_ARGUMENT : ORT_FAIL, error.what());
    }
  }

  Extents extents(const OrtTensorTypeAndShapeInfo* info) const {
    size_t rank = 0;
    check(table->GetDimensionsCount(info, &rank));
    Extents dims(rank);
    check(table->GetDimensions(info, dims.data(), rank));
    return dims;
  }

  const OrtApi* table;
};

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// One node type for one provider and one combination of dtypes.
struct CustomOp : OrtCustomOp {
  Api api;
  const Op* op;
  std::string node_type;
  Signature types;
  Device device;
};

// Collects a node's attributes. has(attr) says whether the node has one of that name.
// read(attr, items) fills a vector of float or of int64_t, and says whether the type was right.
template <class Has, class Read>
Attrs read_attrs(const Op& op, Has has, Read read) {
  std::vector<Numbers> values;
  for (const Attr& attr : op.attrs) {
    Numbers& value = values.emplace_back(attr.default_value);
    if (!value.empty() && !has(attr)) continue;
    const auto read_as = [&](auto items) {
      require(read(attr, items) && attr.takes(items.size()), op.name,
              ": expected the node to have an attribute ", attr.name, " that is ",
              attr.describe_type());
      value.assign(items.begin(), items.end());
    };
    attr.is_real() ? read_as(std::vector<float>(1)) : read_as(std::vector<int64_t>(1));
  }
  return Attrs(op, std::move(values));
}

OrtStatus* create_kernel(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void** kernel);
OrtStatus* compute(void* kernel, OrtKernelContext*);
void destroy_kernel(void* kernel);
OrtStatus* infer_shapes(const OrtCustomOp*, OrtShapeInferContext*);

}  // namespace opgraft::ort
