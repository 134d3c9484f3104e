// The one TensorRT plugin class, which any operator's descriptor fills in.
#pragma once

#include "fields.h"

namespace opgraft::trt {

nvinfer1::IPluginV3* new_plugin(const Op& op, const std::string& name, const Settings& settings);

}  // namespace opgraft::trt
