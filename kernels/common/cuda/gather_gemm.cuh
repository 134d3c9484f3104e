// out[row, column] = sum over k of gathered[row, k] * weights[column, k], where the number of rows
// is known only on the device. Persistent blocks stream both sides through a ring of shared-memory
// stages into tensor cores, and pick their tile size from that number.
//
// K is counted in 16-byte chunks. A `Source` gives:
//   int groups, columns, chunks      columns and chunks are for one group
//   const uint4* weights             [groups * columns, chunks]
//   using Large                      its tile where there are rows enough
//   int rows()
//   Row row(int index, bool valid)   what a thread keeps for each row that it loads
//   Step step(int group, int chunk)  what those rows share; chunk may be past the end
//   Pending fetch(to, Row, Step)     starts on one chunk for shared memory, by copy_async or loads
//   void land(to, Pending)           stores what was loaded, after a stage has been multiplied
//   float bias(int column)           column counts through all groups
//   Sink sink(int index)             then sink(column, value) writes one result
#pragma once

#include "common/cuda/device.cuh"

namespace opgraft::cuda {
namespace gemm {

constexpr int kStageChunks = 4;  // of K, in each row of a stage
constexpr int kRowsPerPass = kThreads / kStageChunks;
constexpr int kSharedBytes = 64 * 1024;  // the most that Turing gives a block
constexpr int kMmaRows = 16, kMmaColumns = 8;

template <int kRows_, int kColumns_, int kRowWarps_>
struct Tile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kRowWarps = kRowWarps_;
  static constexpr int kWarpRows = kRows / kRowWarps,
                       kWarpColumns = kColumns / (kWarps / kRowWarps);
  static constexpr int kM = kWarpRows / kMmaRows, kN = kWarpColumns / kMmaColumns;
  static constexpr int kStageSize = (kRows + kColumns) * kStageChunks;
  static constexpr int kStages = kSharedBytes / (kStageSize * kVectorBytes);
};

using Small = Tile<64, 64, 4>;

// The swizzle puts the same chunk of any eight consecutive rows in different banks.
OPGRAFT_DEVICE int slot(int row, int chunk) {
  return row * kStageChunks + (chunk ^ (row >> 1 & 3));
}

template <class T, int kM, int kN>
OPGRAFT_DEVICE void multiply_on_tensor_cores(float (&sum)[kM][kN][4], const uint4* a,
                                             const uint4* b) {
  const int lane = threadIdx.x % kWarpSize;
  const auto fragment = [](uint32_t (&r)[4], const uint4* row) {
    load_matrices(r, row);
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) r[i] = round_to_tf32(r[i]);
    }
  };
#pragma unroll
  for (int chunk = 0; chunk < kStageChunks; chunk += 2) {
    uint32_t columns[kN / 2][4];
#pragma unroll
    for (int n = 0; n < kN / 2; ++n) {
      fragment(columns[n], b + slot(n * 16 + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
    }
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      uint32_t rows[4];
      fragment(rows, a + slot(m * kMmaRows + lane % 16, chunk + lane / 16));
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        mma<T>(sum[m][n], rows, columns[n / 2][n % 2 * 2], columns[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
}

// Full fp32 products. Each lane owns the sums that mma would give it.
template <class T, int kM, int kN>
OPGRAFT_DEVICE void multiply_exactly(float (&sum)[kM][kN][4], const uint4* a, const uint4* b) {
  constexpr int kWidth = kPerVector<T>;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int chunk = 0; chunk < kStageChunks; ++chunk) {
    Pack<T, kWidth> columns[2 * kN];
#pragma unroll
    for (int n = 0; n < 2 * kN; ++n) {
      const int column = n / 2 * kMmaColumns + lane % 4 * 2 + n % 2;
      columns[n] = load<kWidth>(reinterpret_cast<const T*>(b + slot(column, chunk)));
    }
#pragma unroll
    for (int m = 0; m < 2 * kM; ++m) {
      const auto row = load<kWidth>(reinterpret_cast<const T*>(a + slot(m * 8 + lane / 4, chunk)));
#pragma unroll
      for (int n = 0; n < 2 * kN; ++n) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          sum[m / 2][n / 2][m % 2 * 2 + n % 2] += to_float(row[i]) * to_float(columns[n][i]);
        }
      }
    }
  }
}

// Whether T's products go to tensor cores in this build of the kernel.
template <class T, bool kExact>
OPGRAFT_DEVICE bool on_tensor_cores() {
  return !kExact && (std::is_same_v<T, Half> || has_ampere_mma());
}

template <class T, bool kExact, class Shape, class Source>
OPGRAFT_DEVICE void compute_tile(const Source& source, int rows, int group, int first_row,
                                 int first_column) {
  constexpr int kPasses = Shape::kRows / kRowsPerPass;
  const int load_row = threadIdx.x / kStageChunks, load_chunk = threadIdx.x % kStageChunks;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_row = warp % Shape::kRowWarps * Shape::kWarpRows;
  const int warp_column = warp / Shape::kRowWarps * Shape::kWarpColumns;
  const bool busy = first_row + warp_row < rows && first_column + warp_column < source.columns;
  const int steps = (source.chunks + kStageChunks - 1) / kStageChunks;
  uint4* ring = &shared<uint4>();

  typename Source::Row own[kPasses];
  typename Source::Pending pending[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = first_row + pass * kRowsPerPass + load_row;
    own[pass] = source.row(row, row < rows);
  }
  const int column = first_column + load_row;
  const unsigned weights = unsigned(group * source.columns + column) * source.chunks;
  // This thread's first slot in a stage. Passes are a multiple of the swizzle's period apart.
  const auto target = [&](int step, int pass) {
    return ring + step % Shape::kStages * Shape::kStageSize + slot(load_row, load_chunk) +
           pass * kThreads;
  };
  // Always commits, so that a wait counts the same number of groups at the end of K.
  const auto prefetch = [&](int step) {
    if (step < steps) {
      const int chunk = step * kStageChunks + load_chunk;
      const auto shared_part = source.step(group, chunk);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        pending[pass] = source.fetch(target(step, pass), own[pass], shared_part);
#pragma unroll
      for (int pass = 0; pass < Shape::kColumns / kRowsPerPass; ++pass) {
        const bool valid = chunk < source.chunks && column + pass * kRowsPerPass < source.columns;
        const unsigned from = weights + pass * kRowsPerPass * unsigned(source.chunks) + chunk;
        copy_async(target(step, kPasses + pass), source.weights + (valid ? from : 0), valid);
      }
    }
    commit_copies();
  };
  const auto land = [&](int step) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (step < steps) source.land(target(step, pass), pending[pass]);
    }
  };

  float sum[Shape::kM][Shape::kN][4] = {};
#pragma unroll 1
  for (int step = 0; step < Shape::kStages - 1; ++step) prefetch(step), land(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_copies<Shape::kStages - 2>();
    __syncthreads();  // this stage has arrived, and every warp is done with the one before
    prefetch(step + Shape::kStages - 1);
    const uint4* stage = ring + step % Shape::kStages * Shape::kStageSize;
    const uint4* a = stage + warp_row * kStageChunks;
    const uint4* b = stage + (Shape::kRows + warp_column) * kStageChunks;
    if (busy && on_tensor_cores<T, kExact>()) {
      multiply_on_tensor_cores<T>(sum, a, b);
    } else if (busy) {
      multiply_exactly<T>(sum, a, b);
    }
    land(step + Shape::kStages - 1);
  }
  __syncthreads();  // before the next tile overwrites the ring

  const int lane_column = first_column + warp_column + lane % 4 * 2;
  const int group_start = group * source.columns;
  float bias[2 * Shape::kN];
#pragma unroll
  for (int n = 0; n < 2 * Shape::kN; ++n) {
    bias[n] = source.bias(group_start +
                          min(lane_column + n / 2 * kMmaColumns + n % 2, source.columns - 1));
  }
#pragma unroll
  for (int m = 0; m < 2 * Shape::kM; ++m) {
    const int row = first_row + warp_row + m * 8 + lane / 4;
    if (row >= rows) break;
    const auto sink = source.sink(row);
#pragma unroll
    for (int n = 0; n < 2 * Shape::kN; ++n) {
      const int at = lane_column + n / 2 * kMmaColumns + n % 2;
      if (at < source.columns)
        sink(group_start + at, sum[m / 2][n / 2][m % 2 * 2 + n % 2] + bias[n]);
    }
  }
}

template <class Shape, class Source>
OPGRAFT_PORTABLE int64_t tile_count(const Source& source, int64_t rows) {
  return ceil_div(rows, Shape::kRows) * ceil_div(source.columns, Shape::kColumns) * source.groups;
}

// Neighbouring blocks share rows, so a gathered row comes from memory once.
template <class T, bool kExact, class Shape, class Source>
OPGRAFT_DEVICE void compute_tiles(const Source& source, int rows) {
  const int per_group = (source.columns + Shape::kColumns - 1) / Shape::kColumns;
  const int across = per_group * source.groups;
  for (int64_t tile = blockIdx.x; tile < tile_count<Shape>(source, rows); tile += gridDim.x) {
    const int down = static_cast<int>(tile / across), along = static_cast<int>(tile % across);
    compute_tile<T, kExact, Shape>(source, rows, along / per_group, down * Shape::kRows,
                                   along % per_group * Shape::kColumns);
  }
}

template <class T, bool kExact, class Source>
__global__ void __launch_bounds__(kThreads, kExact || (!OPGRAFT_AMPERE) ? 1 : 2)
    gather_gemm(Source source, int least_large_tiles) {
  using Large = typename Source::Large;
  const int rows = source.rows();
  if (source.columns > Small::kColumns && tile_count<Large>(source, rows) >= least_large_tiles) {
    compute_tiles<T, kExact, Large>(source, rows);
  } else {
    compute_tiles<T, kExact, Small>(source, rows);
  }
}

}  // namespace gemm

template <class T, class Source>
void launch_gather_gemm(const Call& call, const Source& source, int64_t most_rows) {
  constexpr int kBlocksPerMultiprocessor = 2;
  require(int64_t{source.groups} * source.columns * source.chunks <= UINT32_MAX,
          "expected packed weights of less than 64 GiB");
  const int multiprocessors = multiprocessor_count();
  const int64_t blocks = std::min<int64_t>(gemm::tile_count<gemm::Small>(source, most_rows),
                                           multiprocessors * kBlocksPerMultiprocessor);
  auto kernel = gemm::gather_gemm<T, false, Source>;
  if constexpr (std::is_same_v<T, float>) {
    if (!call.tf32) kernel = gemm::gather_gemm<T, true, Source>;
  }
  // Large tiles move half the bytes for each product, which is worth leaving a third of the chip
  // idle.
  launch(call, kernel, blocks, gemm::kSharedBytes, source, multiprocessors * 2 / 3);
}

}  // namespace opgraft::cuda
