#include "fields.h"

#include <cstring>

namespace opgraft::trt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldType;

constexpr Attr kTf32 = {"tf32", AttrType::kInt, "", 0, 1};

const PluginField* find(const nvinfer1::PluginFieldCollection* fields, const char* name) {
  for (int32_t i = 0; fields && i < fields->nbFields; ++i) {
    const PluginField& field = fields->fields[i];
    if (field.name && std::strcmp(field.name, name) == 0) return &field;
  }
  return nullptr;
}

// Fields read from an engine need not be aligned.
template <class T>
void append(const PluginField& field, std::vector<double>& values) {
  for (int32_t i = 0; i < field.length; ++i) {
    T value;
    std::memcpy(&value, static_cast<const char*>(field.data) + i * sizeof value, sizeof value);
    values.push_back(static_cast<double>(value));
  }
}

void read(const Op& op, const Attr& attr, const PluginField* field, std::vector<double>& values) {
  if (field && field->data && field->length == attr.length) {
    const bool real = attr.type == AttrType::kFloat;
    if (real && field->type == PluginFieldType::kFLOAT32) return append<float>(*field, values);
    if (real && field->type == PluginFieldType::kFLOAT64) return append<double>(*field, values);
    if (!real && field->type == PluginFieldType::kINT32) return append<int32_t>(*field, values);
    if (!real && field->type == PluginFieldType::kINT64) return append<int64_t>(*field, values);
  }
  fail(Fault::kValue, op.name, ": expected a plugin field ", attr.name, " that is ",
       describe_type(attr));
}

}  // namespace

Settings read_fields(const Op& op, const nvinfer1::PluginFieldCollection* fields) {
  std::vector<double> values, tf32;
  for (const Attr& attr : op.attrs) read(op, attr, find(fields, attr.name), values);
  if (const PluginField* field = find(fields, kTf32.name)) read(op, kTf32, field, tf32);
  return {Attrs(op, std::move(values)), !tf32.empty() && tf32[0] != 0};
}

Fields::Fields(const Op& op, const Settings* settings) {
  std::vector<Attr> attrs = op.attrs;
  attrs.push_back(kTf32);
  std::vector<double> values;
  if (settings) {
    values = settings->attrs.values();
    values.push_back(settings->tf32);
  }
  words_.resize(values.size());
  size_t at = 0;
  for (const Attr& attr : attrs) {
    const bool real = attr.type == AttrType::kFloat;
    fields_.emplace_back(attr.name, settings ? &words_[at] : nullptr,
                         real ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32, attr.length);
    for (int i = 0; settings && i < attr.length; ++i, ++at) {
      if (real) {
        words_[at].real = static_cast<float>(values[at]);
      } else {
        words_[at].integer = static_cast<int32_t>(values[at]);
      }
    }
  }
  collection_.nbFields = static_cast<int32_t>(fields_.size());
  collection_.fields = fields_.data();
}

}  // namespace opgraft::trt
