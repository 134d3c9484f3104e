// Gives ONNX Runtime a node's output shapes at load. Without them, every later shape is unknown.
#include <atomic>

#include "api.h"

namespace opgraft::ort {
namespace {

using Names = std::vector<const char*>;

// ONNX Runtime takes equal names for equal sizes, so a computed dimension gets a name of its own.
std::string name_of(const Dim& dim, const std::vector<Names>& input_names) {
  static std::atomic<uint64_t> serial{0};
  if (dim.known()) return "";
  const char* given =
      dim.kind() == Dim::Kind::kInput ? input_names[dim.input()][dim.axis()] : nullptr;
  return given && *given ? given : join(kPackage, "_dim_", serial++);
}

void infer(const CustomOp& custom, OrtShapeInferContext* context) {
  const Api& api = custom.api;
  const Op& op = *custom.op;
  const auto find = [&](const Attr& attr) {
    const OrtOpAttr* value = nullptr;
    return api.succeeded(api->ShapeInferContext_GetAttribute(context, attr.name, &value)) ? value
                                                                                          : nullptr;
  };
  const Attrs attrs = read_attrs(op, find, [&](const Attr& attr, auto& items) {
    constexpr OrtOpAttrType kTypes[] = {ORT_OP_ATTR_INT, ORT_OP_ATTR_FLOAT, ORT_OP_ATTR_INTS,
                                        ORT_OP_ATTR_FLOATS};
    const OrtOpAttr* value = find(attr);
    size_t bytes = 0;
    const auto read = [&] {
      return api.succeeded(api->ReadOpAttr(value, kTypes[static_cast<int>(attr.type)], items.data(),
                                           items.size() * sizeof items[0], &bytes));
    };
    if (!value) return false;
    const bool fits = read();  // if not, it says how much room is needed
    if (!attr.is_list()) return fits;
    items.resize(bytes / sizeof items[0]);
    return fits || (!items.empty() && read());
  });

  std::vector<std::optional<Extents>> inputs;
  std::vector<Names> names;
  std::vector<DType> types;
  size_t count = 0;
  api.check(api->ShapeInferContext_GetInputCount(context, &count));
  for (size_t i = 0; i < count; ++i) {
    OrtTensorTypeAndShapeInfo* info = nullptr;  // the context keeps it
    ONNXTensorElementDataType type;
    api.check(api->ShapeInferContext_GetInputTypeShape(context, i, &info));
    api.check(api->GetTensorElementType(info, &type));
    const size_t rank = inputs.emplace_back(api.extents(info))->size();
    if (rank == 0) return;  // an unknown rank reads the same as a scalar
    api.check(api->GetSymbolicDimensions(info, names.emplace_back(rank).data(), rank));
    types.push_back(static_cast<DType>(type));
  }

  const std::vector<DType> outputs = output_types(op, types);
  const Shapes shapes(op, attrs, inputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Extents extents;
    std::vector<std::string> symbols;
    for (const Dim& dim : shapes.outputs()[i]) {
      extents.push_back(dim.known() ? dim.value() : kUnknown);
      symbols.push_back(name_of(dim, names));
    }
    Names pointers;
    for (const std::string& symbol : symbols) pointers.push_back(symbol.c_str());
    OrtTensorTypeAndShapeInfo* info = nullptr;
    api.check(api->CreateTensorTypeAndShapeInfo(&info));
    const Owned<OrtTensorTypeAndShapeInfo> owned(info, api->ReleaseTensorTypeAndShapeInfo);
    api.check(api->SetTensorElementType(info, static_cast<ONNXTensorElementDataType>(outputs[i])));
    api.check(api->SetDimensions(info, extents.data(), extents.size()));
    api.check(api->SetSymbolicDimensions(info, pointers.data(), pointers.size()));
    api.check(api->ShapeInferContext_SetOutputTypeShape(context, i, info));
  }
}

}  // namespace

OrtStatus* infer_shapes(const OrtCustomOp* base, OrtShapeInferContext* context) {
  const CustomOp& custom = *static_cast<const CustomOp*>(base);
  return custom.api.guarded([&] { infer(custom, context); });
}

}  // namespace opgraft::ort
