// The operators of one package: opgraft itself, or an extension.
#pragma once

#include <string>
#include <vector>

#include "core/op.h"

namespace opgraft {

// The build generates these three, from the folders.
extern const char* const kPackage;
extern const char* const kDomain;  // the ONNX domain, and the TensorRT plugin namespace
std::vector<Op> describe_operators();

// Every operator. It throws if a descriptor is unsound.
const std::vector<Op>& registry();

// The types of an operator's nodes and plugins, one for each body that a file may have: "Pool",
// "Pool_2" and so on. ONNX Runtime holds one schema for each name, so version 2 is "PoolV2".
std::vector<std::string> node_types(const Op& op);

}  // namespace opgraft
