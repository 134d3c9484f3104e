#include "interpreter/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "interpreter/fault.h"

namespace simulator {

void Clock::advance() {
  if (++epoch > kLastEpoch) lacks("launches with this many barriers");
}

Region::Region(const char* space, size_t size)
    : space_(space), size_(size), data_(size), states_(size) {}

void Region::report_race(const Clock& clock, const Stamp& other, const char* did) const {
  if (other.epoch < clock.block_epoch)
    fail("a race between blocks: another block ", did, " this ", space_, " memory");
  fail("a race within a block: another thread ", did, " this ", space_,
       " memory, with no barrier since");
}

template <Region::Kind kKind>
void Region::record(const Clock& clock, size_t at, int size, const void* value) {
  if (!histories_.get()) histories_ = Zeros<History>(size_);
  const auto by_another_block = [&](const Stamp& other) {
    return other.epoch != 0 && other.epoch < clock.block_epoch;
  };
  const auto by_another_warp = [&](const Stamp& other) {
    return other.epoch >= clock.barrier_epoch &&
           (other.by_several_warps || other.thread / kLanes != clock.thread / kLanes);
  };
  const auto unordered = [&](const Stamp& other) {
    return by_another_block(other) || by_another_warp(other) ||
           (other.epoch >= clock.warp_epoch && (other.by_several || other.thread != clock.thread));
  };
  const auto agrees_with = [&](const Stamp& write) {
    if (kKind == Kind::kAtomic) return bool(write.atomic);
    return value && !write.atomic && std::memcmp(data_.get() + at, value, size) == 0;
  };
  const auto step = [&](History history) {
    if (unordered(history.write) && !agrees_with(history.write))
      report_race(clock, history.write, "wrote");
    if (kKind != Kind::kRead && unordered(history.read)) report_race(clock, history.read, "read");
    // Another block's access is unordered with all that follow, so it is the one to keep.
    Stamp& last = kKind == Kind::kRead ? history.read : history.write;
    if (!by_another_block(last))
      last = {clock.epoch, clock.thread, unordered(last), by_another_warp(last),
              kKind == Kind::kAtomic};
    return history;
  };
  // The bytes of one access nearly always share their history.
  History* histories = histories_.get() + at;
  uint64_t before = std::bit_cast<uint64_t>(histories[0]);
  History after = step(histories[0]);
  for (int i = 0; i < size; ++i) {
    if (std::bit_cast<uint64_t>(histories[i]) != before) {
      before = std::bit_cast<uint64_t>(histories[i]);
      after = step(histories[i]);
    }
    histories[i] = after;
  }
}

void Region::require_no_copy(size_t at, int size) const {
  for (int i = 0; i < size; ++i) {
    if (states_.get()[at + i] == kBeingCopied)
      fail("a missing wait: an asynchronous copy to this memory is unfinished");
  }
}

void Region::require_written(size_t at, int size, uint32_t needed) const {
  for (int i = 0; i < size; ++i) {
    if (states_.get()[at + i] == kWritten) continue;
    require_no_copy(at, size);
    if (needed >> i & 1)
      fail("an unwritten read: nothing wrote byte ", at + i, " of this ", space_, " memory");
  }
}

const char* Region::load(const Clock& clock, size_t at, int size, uint32_t needed) {
  record<Kind::kRead>(clock, at, size);
  require_written(at, size, needed);
  return data_.get() + at;
}

void Region::store(const Clock& clock, size_t at, const void* from, int size) {
  require_no_copy(at, size);
  record<Kind::kWrite>(clock, at, size, from);
  copy_in(at, from, size);
}

char* Region::update_atomically(const Clock& clock, size_t at, int size) {
  record<Kind::kAtomic>(clock, at, size);
  require_written(at, size, kEveryByte);
  return data_.get() + at;
}

void Region::begin_copy(const Clock& clock, size_t at, int size) {
  require_no_copy(at, size);
  record<Kind::kWrite>(clock, at, size);
  std::fill_n(states_.get() + at, size, kBeingCopied);
}

void Region::finish_copy(const Clock& clock, size_t at, const void* from, int size) {
  record<Kind::kWrite>(clock, at, size);
  copy_in(at, from, size);
}

size_t Region::copy_out(size_t at, void* to, size_t size) const {
  std::memcpy(to, data_.get() + at, size);
  const State* states = states_.get() + at;
  const size_t unwritten = size - std::count(states, states + size, kWritten);
  for (size_t i = 0; unwritten && i < size; ++i) {
    if (states[i] != kWritten) static_cast<unsigned char*>(to)[i] = 0xff;
  }
  return unwritten;
}

void Region::copy_in(size_t at, const void* from, size_t size) {
  std::memcpy(data_.get() + at, from, size);
  std::memset(states_.get() + at, kWritten, size);
}

void Region::copy_in(size_t at, const Region& from, size_t from_at, size_t size) {
  std::memmove(data_.get() + at, from.data_.get() + from_at, size);
  std::memmove(states_.get() + at, from.states_.get() + from_at, size);
}

void Region::fill(size_t at, int value, size_t size) {
  std::memset(data_.get() + at, value, size);
  std::memset(states_.get() + at, kWritten, size);
}

DeviceMemory::DeviceMemory() {
  void* pages =
      mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail("cannot reserve addresses for device memory");
  first_ = next_ = reinterpret_cast<uint64_t>(pages);
}

uint64_t DeviceMemory::allocate(size_t size, int device) {
  constexpr uint64_t kGap = 1 << 16;  // so that an overrun does not land in a neighbour
  const uint64_t address = (next_ / kGap + 2) * kGap;
  if (!is_device_address(address + size)) fail("device addresses have run out");
  next_ = address + size;
  live_bytes_ += size;
  allocations_[address] = std::make_unique<Allocation>(address, size, device);
  return address;
}

void DeviceMemory::release(uint64_t address) {
  const auto found = allocations_.find(address);
  if (found == allocations_.end()) fail("a bad free: this is not the start of an allocation");
  live_bytes_ -= found->second->size();
  allocations_.erase(found);
}

Allocation* DeviceMemory::find(uint64_t address, size_t size) const {
  const auto above = allocations_.upper_bound(address);
  if (above == allocations_.begin()) return nullptr;
  Allocation* below = std::prev(above)->second.get();
  return below->holds(address, size) ? below : nullptr;
}

Allocation& DeviceMemory::at(uint64_t address, size_t size) const {
  if (Allocation* found = find(address, size)) return *found;
  if (!is_device_address(address))
    fail("a host address, ", reinterpret_cast<void*>(address), ", where a device's is needed");
  fail("an overrun: ", size, " bytes at ", reinterpret_cast<void*>(address),
       " are in no live allocation");
}

void DeviceMemory::forget_accesses() {
  for (const auto& [address, allocation] : allocations_) allocation->forget_accesses();
}

}  // namespace simulator
