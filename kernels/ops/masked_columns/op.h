// The two halves of a masked convolution done with a column buffer, for K listed positions:
//   masked_im2col: columns[(c * kh + i) * kw + j, q] = input[0, c, rows[q] - pad_h + i, cols[q] -
//   pad_w + j] masked_col2im: output[0, c, rows[q], cols[q]] = columns[c, q], and 0 elsewhere
//
// Both are one gather, to[c, r, k] = from[c, source(r, k)] or 0, so each output is written once,
// in order. col2im first turns its list into a map from cells to positions. They are bound by
// memory bandwidth.
#pragma once

#include "common/portable.h"
#include "core/call.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(masked_im2col)
OPGRAFT_DECLARE_KERNELS(masked_col2im)

namespace columns {

enum Input { kSource, kRows, kCols, kGrid };

struct Gather {
  int64_t channels, source_size, rows, length;
};

struct Positions {
  Positions(const Call& call, HeightWidth grid)
      : rows(call, kRows), cols(call, kCols), count(call.problem.in[kRows][0]), grid(grid) {}

  OPGRAFT_PORTABLE bool valid(int64_t q) const {
    return rows[q] >= 0 && rows[q] < grid.h && cols[q] >= 0 && cols[q] < grid.w;
  }
  OPGRAFT_PORTABLE int64_t cell(int64_t q) const { return rows[q] * grid.w + cols[q]; }

  Integers rows, cols;
  int64_t count;
  HeightWidth grid;
};

struct Im2col {
  explicit Im2col(const Call& call)
      : image{call.problem.in[kSource][2], call.problem.in[kSource][3]},
        kernel(call.problem.attrs.pair("kernel_shape")),
        pad(call.problem.attrs.pair("padding")),
        positions(call, {image.h + 2 * pad.h - kernel.h + 1, image.w + 2 * pad.w - kernel.w + 1}),
        gather{call.problem.in[kSource][1], image.h * image.w, kernel.h * kernel.w,
               positions.count} {}

  // The element of a channel that a tap of position q reads, or -1.
  OPGRAFT_PORTABLE int64_t source(int64_t tap, int64_t q) const {
    if (!positions.valid(q)) return -1;
    const int i = static_cast<int>(tap) / static_cast<int>(kernel.w);
    const int64_t y = positions.rows[q] - pad.h + i,
                  x = positions.cols[q] - pad.w + tap - i * kernel.w;
    return y >= 0 && y < image.h && x >= 0 && x < image.w ? y * image.w + x : -1;
  }

  HeightWidth image, kernel, pad;
  Positions positions;
  Gather gather;
};

struct Col2im {
  explicit Col2im(const Call& call)
      : positions(call, {call.problem.out[0][2], call.problem.out[0][3]}),
        gather{call.problem.out[0][1], positions.count, 1, call.problem.out[0].count(2)},
        owners(Workspace(call.workspace).take<int32_t>(gather.length)) {}

  OPGRAFT_PORTABLE int64_t source(int64_t, int64_t cell) const { return owners[cell]; }

  Positions positions;
  Gather gather;
  int32_t* owners;  // for each cell, the last position that names it, or -1
};

}  // namespace columns
}  // namespace opgraft
