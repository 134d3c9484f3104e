#include "core/c_api/json.h"

#include <iomanip>

#include "core/call.h"

namespace opgraft {
namespace {

std::string text(const char* value) { return value ? join(std::quoted(value)) : "null"; }

template <class Items, class Fn>
std::string list(const Items& items, Fn each) {
  std::string out;
  for (const auto& item : items) out += join(out.empty() ? "" : ",", each(item));
  return "[" + out + "]";
}

std::string of_dim(const Dim& dim) {
  static const char* const kNames[] = {"", "input", "add", "sub", "mul", "div", "min", "max"};
  if (dim.known()) return join(dim.value());
  const std::string name = text(kNames[static_cast<int>(dim.kind())]);
  if (dim.kind() == Dim::Kind::kInput)
    return join('[', name, ',', dim.input(), ',', dim.axis(), ']');
  return join('[', name, ',', of_dim(dim.left()), ',', of_dim(dim.right()), ']');
}

std::string of_dims(const Dims& dims) { return list(dims, of_dim); }

std::string of_types(const std::vector<DType>& types) {
  return list(types, [](DType type) { return text(name_of(type)); });
}

std::string of_arg(const Arg& arg) {
  return join(R"({"name":)", text(arg.name), R"(,"doc":)", text(arg.doc), R"(,"when_absent":)",
              arg.when_absent ? join(*arg.when_absent) : "null", '}');
}

std::string of_attr(const Attr& attr) {
  static const char* const kTypes[] = {"int", "float", "ints"};
  return join(R"({"name":)", text(attr.name), R"(,"doc":)", text(attr.doc), R"(,"type":)",
              text(kTypes[static_cast<int>(attr.type)]), R"(,"length":)", attr.length, '}');
}

std::string of_op(const Op& op) {
  return join(R"({"name":)", text(op.name), R"(,"onnx_type":)", text(op.onnx_type),
              R"(,"version":)", op.version, R"(,"doc":)", text(op.doc), R"(,"fusable":)",
              op.prefer == Prefer::kBodyWhenFusable ? "true" : "false", R"(,"inputs":)",
              list(op.inputs, of_arg), R"(,"outputs":)", list(op.outputs, of_arg), R"(,"attrs":)",
              list(op.attrs, of_attr), R"(,"signatures":)", list(graph_signatures(op), of_types),
              '}');
}

}  // namespace

std::string describe_library() {
  return join(R"({"cuda":)", text(OPGRAFT_IF_CUDA(OPGRAFT_CUDA_BUILD)), R"(,"cpu":)",
              text(cpu_instruction_set()), R"(,"ops":)", list(registry(), of_op), '}');
}

std::string describe_plan(const Shapes& shapes, const std::vector<DType>& output_types,
                          size_t workspace) {
  return join(R"({"inputs":)", list(shapes.inputs(), of_dims), R"(,"outputs":)",
              list(shapes.outputs(), of_dims), R"(,"dtypes":)", of_types(output_types),
              R"(,"workspace":)", workspace, '}');
}

}  // namespace opgraft
