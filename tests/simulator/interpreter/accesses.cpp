// Loads, stores, atomics and asynchronous copies.
#include <algorithm>

#include "interpreter/lanewise.h"

namespace simulator {
namespace {

void require_aligned(uint64_t address, int size) {
  if (address % size)
    fail("a misaligned access: ", size, " bytes at ", reinterpret_cast<void*>(address));
}

struct Place {
  Region& region;
  size_t at;
};

struct Global {
  static constexpr const char* kName = ".global";

  static Place find(Block& block, uint64_t address, int size) {
    require_aligned(address, size);
    if (!block.last_used || !block.last_used->holds(address, size)) {
      Allocation& found = block.memory.at(address, size);
      if (found.device != block.device) fail("an access to the memory of another device");
      block.last_used = &found;
    }
    return {*block.last_used, address - block.last_used->address};
  }

  // As compute-sanitizer's initcheck may want, even bytes that the kernel goes on to ignore.
  static uint32_t needed(const Instruction&) { return Region::kEveryByte; }
};

struct Shared {
  static constexpr const char* kName = ".shared";

  static Place find(Block& block, uint64_t address, int size) {
    return {*block.shared, shared_offset(block, address, size)};
  }

  // The compiler widens loads over padding, and says which bytes it uses.
  static uint32_t needed(const Instruction& instruction) { return instruction.used_bytes; }
};

uint64_t address_in(Warp& warp, const Instruction& instruction, int operand, int lane,
                    int nth_address = 0) {
  return warp.operand(instruction, operand).get<uint64_t>(lane) + instruction.offsets[nth_address];
}

template <class T, int kCount>
void set_registers(Warp& warp, const Instruction& instruction, int lane, const char* bytes) {
  for (int i = 0; i < kCount; ++i) {
    T value;
    std::memcpy(&value, bytes + i * sizeof value, sizeof value);
    warp.operand(instruction, i).set(lane, value);
  }
}

template <class T, int kCount>
void load_parameter(Warp& warp, const Instruction& instruction, Mask active) {
  const std::vector<char>& parameters = warp.block->parameters;
  warp.each_thread(active, [&](int lane) {
    const uint64_t at = address_in(warp, instruction, kCount, lane);
    require_aligned(at, sizeof(T[kCount]));
    if (at >= parameters.size() || at + sizeof(T[kCount]) > parameters.size())
      fail("an overrun of the kernel's parameters");
    set_registers<T, kCount>(warp, instruction, lane, &parameters[at]);
  });
}

template <class Space, class T, int kCount>
void load(Warp& warp, const Instruction& instruction, Mask active) {
  constexpr int kSize = sizeof(T[kCount]);
  Block& block = *warp.block;
  warp.each_thread(active, [&](int lane) {
    const auto [region, at] =
        Space::find(block, address_in(warp, instruction, kCount, lane), kSize);
    set_registers<T, kCount>(warp, instruction, lane,
                             region.load(block.clock, at, kSize, Space::needed(instruction)));
  });
}

template <class Space, class T, int kCount>
void store(Warp& warp, const Instruction& instruction, Mask active) {
  warp.each_thread(active, [&](int lane) {
    T values[kCount];
    for (int i = 0; i < kCount; ++i) values[i] = warp.operand(instruction, 1 + i).get<T>(lane);
    const auto [region, at] =
        Space::find(*warp.block, address_in(warp, instruction, 0, lane), sizeof values);
    region.store(warp.block->clock, at, values, sizeof values);
  });
}

template <class Space, class T, int kCount, class Combine>
void update_atomically(Warp& warp, const Instruction& instruction, Mask active) {
  warp.each_thread(active, [&](int lane) {
    T values[kCount];
    const auto [region, at] =
        Space::find(*warp.block, address_in(warp, instruction, kCount, lane), sizeof values);
    char* bytes = region.update_atomically(warp.block->clock, at, sizeof values);
    std::memcpy(values, bytes, sizeof values);
    for (int i = 0; i < kCount; ++i)
      values[i] = Combine{}(values[i], warp.operand(instruction, kCount + 1 + i).get<T>(lane));
    set_registers<T, kCount>(warp, instruction, lane, bytes);
    std::memcpy(bytes, values, sizeof values);
  });
}

template <class T, int kCount>
void add_vectors(Operations& table, const std::string& vector) {
  std::vector<std::string> types = {suffix<T>()};
  if (std::is_unsigned_v<T>) types.push_back(bits_suffix<T>());
  if (std::is_unsigned_v<T> && sizeof(T) >= 4) types.push_back(join(".f", 8 * sizeof(T)));
  for (const std::string& type : types) {
    const std::string shape = vector + type;
    table["ld.param" + shape] = {load_parameter<T, kCount>, kCount + 1};
    table["ld.global" + shape] = {load<Global, T, kCount>, kCount + 1};
    table["ld.global.nc" + shape] = table["ld.global" + shape];
    table["ld.shared" + shape] = {load<Shared, T, kCount>, kCount + 1};
    using Bits = std::make_unsigned_t<T>;
    table["st.global" + shape] = {store<Global, Bits, kCount>, kCount + 1};
    table["st.shared" + shape] = {store<Shared, Bits, kCount>, kCount + 1};
  }
}

template <class T>
void add_loads_and_stores(Operations& table) {
  add_vectors<T, 1>(table, "");
  if constexpr (std::is_unsigned_v<T>) add_vectors<T, 2>(table, ".v2");
  if constexpr (std::is_unsigned_v<T> && sizeof(T) < 8) add_vectors<T, 4>(table, ".v4");
}

template <class Space>
void add_atomics(Operations& table) {
  using Largest = decltype([](int32_t a, int32_t b) { return std::max(a, b); });
  const std::string atom = join("atom", Space::kName);
  table[atom + ".add.u32"] = {update_atomically<Space, uint32_t, 1, std::plus<>>, 3};
  table[atom + ".add.f32"] = {update_atomically<Space, float, 1, std::plus<>>, 3};
  table[atom + ".max.s32"] = {update_atomically<Space, int32_t, 1, Largest>, 3};
}

void copy_async(Warp& warp, const Instruction& instruction, Mask active) {
  Block& block = *warp.block;
  warp.each_thread(active, [&](int lane) {
    AsyncCopies::Copy copy = {};
    constexpr int kSize = sizeof copy.bytes;
    const uint64_t from = address_in(warp, instruction, 1, lane, 1);
    const uint32_t read = warp.operand(instruction, 3).get<uint32_t>(lane);
    if (warp.operand(instruction, 2).get<int>(lane) != kSize || (read != 0 && read != kSize))
      lacks("copies of other than 16 bytes");
    require_aligned(from, kSize);
    if (read) {
      const auto [region, at] = Global::find(block, from, kSize);
      std::memcpy(copy.bytes.data(), region.load(block.clock, at, kSize), kSize);
    }
    copy.at = shared_offset(block, address_in(warp, instruction, 0, lane), kSize);
    block.shared->begin_copy(block.clock, copy.at, kSize);
    warp.copies[lane].open.push_back(copy);
  });
}

void commit_copies(Warp& warp, const Instruction&, Mask active) {
  warp.each_thread(active, [&](int lane) {
    AsyncCopies& copies = warp.copies[lane];
    copies.committed.push_back(std::exchange(copies.open, {}));
  });
}

void wait_for_copies(Warp& warp, const Instruction& instruction, Mask active) {
  Block& block = *warp.block;
  warp.each_thread(active, [&](int lane) {
    auto& groups = warp.copies[lane].committed;
    for (; groups.size() > warp.operand(instruction, 0).get<size_t>(lane); groups.pop_front()) {
      for (const AsyncCopies::Copy& copy : groups.front())
        block.shared->finish_copy(block.clock, copy.at, copy.bytes.data(), copy.bytes.size());
    }
  });
}

}  // namespace

size_t shared_offset(const Block& block, uint64_t address, int size) {
  const size_t at = static_cast<uint32_t>(address - kSharedAddress);
  require_aligned(at, size);
  if (at + size > block.shared->size()) {
    fail("an overrun: ", size, " bytes at ", static_cast<int32_t>(at), " of ", block.shared->size(),
         " bytes of shared memory");
  }
  return at;
}

void add_memory_operations(Operations& table) {
  add_loads_and_stores<int8_t>(table), add_loads_and_stores<uint8_t>(table);
  add_loads_and_stores<int16_t>(table), add_loads_and_stores<uint16_t>(table);
  add_loads_and_stores<int32_t>(table), add_loads_and_stores<uint32_t>(table);
  add_loads_and_stores<uint64_t>(table);
  add_atomics<Global>(table), add_atomics<Shared>(table);
  table["atom.global.add.v4.f32"] = {update_atomically<Global, float, 4, std::plus<>>, 9};
  table["cp.async.cg.shared.global"] = {copy_async, 4};
  table["cp.async.commit_group"] = {commit_copies, 0};
  table["cp.async.wait_group"] = {wait_for_copies, 1};
}

}  // namespace simulator
