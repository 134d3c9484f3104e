// Global and shared memory, with a record of who touched each byte.
//
// Blocks run one after another, and time advances by one epoch at each block's start and at each
// barrier. Two accesses to a byte are ordered if one thread made both, or if a barrier of their one
// block, or of their one warp, lies between them. Otherwise they race, whichever ran first here,
// unless both read, both are atomic, or both write the same value.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>

namespace simulator {

constexpr int kMostThreads = 1024, kLanes = 32;

// Who makes an access, and when.
struct Clock {
  static constexpr uint32_t kLastEpoch = (1 << 19) - 1;

  void advance();

  uint32_t thread = 0;
  uint32_t epoch = 0;          // from 1 in each launch
  uint32_t block_epoch = 0;    // in which the running block started
  uint32_t barrier_epoch = 0;  // that began at the block's last barrier
  uint32_t warp_epoch = 0;     // the same, or that began at a later barrier of the running warp
};

// Zeroed, and backed by pages only where it is touched.
template <class T>
class Zeros {
 public:
  Zeros() = default;
  explicit Zeros(size_t count) : data_(static_cast<T*>(std::calloc(count + 1, sizeof(T)))) {}
  T* get() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

// One allocation, or one block's shared memory. Its methods take offsets that are in bounds.
class Region {
 public:
  static constexpr uint32_t kEveryByte = ~0u;

  Region(const char* space, size_t size);

  size_t size() const { return size_; }

  // A kernel's accesses, of up to 16 bytes. `needed` has a bit for each byte that must be written.
  const char* load(const Clock& clock, size_t at, int size, uint32_t needed = kEveryByte);
  void store(const Clock& clock, size_t at, const void* from, int size);
  char* update_atomically(const Clock& clock, size_t at, int size);
  // Between these two, any access to the bytes is a fault.
  void begin_copy(const Clock& clock, size_t at, int size);
  void finish_copy(const Clock& clock, size_t at, const void* from, int size);

  // Copies and fills, which never overlap a launch. Bytes that nothing wrote are read as 0xff,
  // which is NaN in every floating type, and are counted.
  size_t copy_out(size_t at, void* to, size_t size) const;
  void copy_in(size_t at, const void* from, size_t size);
  void copy_in(size_t at, const Region& from, size_t from_at, size_t size);
  void fill(size_t at, int value, size_t size);

  void forget_accesses() { histories_ = {}; }

 private:
  enum State : uint8_t { kUnwritten, kWritten, kBeingCopied };
  enum class Kind { kRead, kWrite, kAtomic };

  struct Stamp {
    uint32_t epoch : 19, thread : 10, by_several : 1, by_several_warps : 1, atomic : 1;
  };
  struct History {
    Stamp write, read;
  };

  template <Kind kKind>
  void record(const Clock& clock, size_t at, int size, const void* value = nullptr);
  void require_written(size_t at, int size, uint32_t needed) const;
  void require_no_copy(size_t at, int size) const;
  [[noreturn]] void report_race(const Clock& clock, const Stamp& other, const char* did) const;

  const char* space_;
  size_t size_;
  Zeros<char> data_;
  Zeros<State> states_;
  Zeros<History> histories_;  // of the running launch
};

struct Allocation : Region {
  Allocation(uint64_t address, size_t size, int device)
      : Region("global", size), address(address), device(device) {}

  bool holds(uint64_t first, size_t count) const {
    return first >= address && count <= size() && first - address <= size() - count;
  }

  uint64_t address;
  int device;
};

// Device addresses come from pages that the host cannot touch, and are never used twice.
class DeviceMemory {
 public:
  DeviceMemory();

  uint64_t allocate(size_t size, int device);
  void release(uint64_t address);
  bool is_device_address(uint64_t address) const { return address - first_ < kAddressSpace; }
  // Null unless one live allocation holds all the bytes.
  Allocation* find(uint64_t address, size_t size) const;
  // The same, but it throws a fault that says where the bytes lie.
  Allocation& at(uint64_t address, size_t size) const;

  size_t live_bytes() const { return live_bytes_; }
  void forget_accesses();

  size_t accessed_bytes = 0;  // by kernels, each time that a thread asks for them

 private:
  static constexpr uint64_t kAddressSpace = uint64_t{1} << 40;

  uint64_t first_, next_;
  size_t live_bytes_ = 0;
  std::map<uint64_t, std::unique_ptr<Allocation>> allocations_;
};

}  // namespace simulator
