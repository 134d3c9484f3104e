// What tests call, through opgraft/testing/simulator.py.
#include <iomanip>

#include "host/machine.h"

using namespace simulator;

namespace {

std::string json(std::string text) {
  std::string escaped = join(std::quoted(text));
  for (size_t at; (at = escaped.find('\n')) != escaped.npos;) escaped.replace(at, 1, "\\n");
  return escaped;
}

std::string json(const Record::Launched& launched) {
  return join("[", json(launched.kernel), ",", launched.blocks, ",",
              launched.on_default_stream ? "true" : "false", "]");
}

std::string json(const std::pair<const std::string, int64_t>& count) {
  return join("[", json(count.first), ",", count.second, "]");
}

template <class Items>
std::string json_list(const Items& items) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ",") + json(item);
  return "[" + text + "]";
}

}  // namespace

extern "C" {

Settings* simulator_settings() { return &machine().settings; }

size_t simulator_live_bytes() { return machine().memory.live_bytes(); }

size_t simulator_accessed_bytes() { return machine().memory.accessed_bytes; }

// Gives the record as JSON, and starts a new one.
const char* simulator_take_record() {
  static std::string text;
  const std::lock_guard lock(machine().mutex);
  const Record record = std::exchange(machine().record, {});
  text = join("[", json_list(record.faults), ",", json_list(record.calls), ",",
              json_list(record.launches), ",", json_list(record.instructions), ",",
              record.in_busiest_blocks, "]");
  return text.c_str();
}

// For the stand-ins of torch's kernels, which move whole storages: it waits for the stream and
// copies, with no complaint about unwritten bytes.
int simulator_read(void* to, uint64_t from, size_t size, void* stream) {
  return serve(__func__, [&](Machine& m) {
    m.wait_for_stream(stream);
    const Allocation& source = m.memory.at(from, size);
    source.copy_out(from - source.address, to, size);
  });
}

// The stubs that stubs.py writes call this.
int simulator_lacks(const char* name) {
  return serve(name, [](Machine& m) {
    if (!m.settings.dry_run) lacks("this function");
  });
}

}  // extern "C"
