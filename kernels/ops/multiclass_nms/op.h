// A detector's whole tail. A candidate is one class of one box, and has the index box * C + class.
//   1. Candidates that score above the threshold fall into pools: one for each level, or class.
//   2. Each pool keeps its best top_k, whose scores are then multiplied by their box's factor.
//   3. Greedy suppression, as in ops/nms, runs until the output is full.
//
// Only step 1 touches every score. Step 3 sorts a chunk of the best that are left at a time, and
// reads a box only when its turn comes.
#pragma once

#include "ops/nms/op.h"

namespace opgraft {

OPGRAFT_DECLARE_KERNELS(multiclass_nms)
OPGRAFT_DECLARE_KERNELS(multiclass_nms_rotated)

namespace multiclass {

enum Input { kBoxes, kScores, kFactors, kStarts };
enum Output { kKeptBoxes, kKeptScores, kLabels, kIndices, kCount };

constexpr int64_t kMaxCandidates = 1 << 30;  // in one image
constexpr int64_t kMaxClasses = 1 << 20, kMaxLevels = 64;

struct Settings {
  explicit Settings(const Problem& problem)
      : batch(problem.in[kScores][0]),
        boxes(static_cast<int>(problem.in[kScores][1])),
        classes(static_cast<int>(problem.in[kScores][2])),
        levels(static_cast<int>(problem.in[kStarts].dims.empty() ? 1 : problem.in[kStarts][0])),
        top_k(static_cast<int>(problem.attrs.integer("top_k"))),
        slots(static_cast<int>(problem.attrs.integer("max_output"))),
        shared_boxes(problem.in[kBoxes][2] == 1),
        per_class(top_k > 0 && problem.attrs.integer("top_k_per_class")),
        agnostic(static_cast<int>(problem.attrs.integer("class_agnostic"))),
        iou_threshold(problem.attrs.real("iou_threshold")),
        score_threshold(problem.attrs.real("score_threshold")) {}

  OPGRAFT_PORTABLE int64_t candidates() const { return int64_t{boxes} * classes; }
  OPGRAFT_PORTABLE int pools() const { return per_class ? classes : levels; }
  // The most candidates that can reach step 3.
  OPGRAFT_PORTABLE int64_t finalists() const {
    const int64_t limit = int64_t{pools()} * top_k;
    return top_k > 0 && limit < candidates() ? limit : candidates();
  }
  OPGRAFT_PORTABLE bool classes_compete(int64_t finalists) const {
    return agnostic == 1 || finalists < agnostic;
  }
  // Which of all the images' boxes belongs to a candidate.
  OPGRAFT_PORTABLE int64_t box_at(int64_t image, int box, int label) const {
    return shared_boxes ? image * boxes + box : (image * boxes + box) * classes + label;
  }

  int64_t batch;
  int boxes, classes, levels, top_k, slots;
  bool shared_boxes, per_class;
  int agnostic;
  double iou_threshold, score_threshold;
};

struct Span {
  int first, last;
};

// A level's boxes. Whatever the starts are, the levels cover each box once.
OPGRAFT_PORTABLE Span level_span(const Settings& s, const Integers& starts, int level) {
  Span span = {};
  for (int next = 1; next <= level + 1; ++next) {
    const int64_t start = next < s.levels && starts[next] < s.boxes ? starts[next] : s.boxes;
    span = {span.last, start > span.last ? static_cast<int>(start) : span.last};
  }
  return span;
}

// For one image. The workspace has one for each.
struct CpuScratch {
  static constexpr int kMostLanes = 16;

  template <class Real>
  struct Candidate {
    Real score;
    int32_t index;
  };

  CpuScratch(const Problem& problem, Workspace& space) {
    const Settings s(problem);
    const bool wide = problem.data_type() == DType::kF64;
    const size_t size = wide ? sizeof(Candidate<double>) : sizeof(Candidate<float>);
    candidates = space.take<char>(size * std::min(2 * s.finalists(), s.candidates()));
    sizes = space.take<int>(s.classes);
    bars = space.take<double>(s.classes);
    kept = space.take<RotatedBox<double>>(s.slots + kMostLanes);
    labels = space.take<double>(s.slots + kMostLanes);
  }

  static size_t bytes(const Problem& problem) {
    Workspace space;
    CpuScratch{problem, space};
    return space.bytes();
  }

  void* candidates;
  int* sizes;  // of each class's pool
  void* bars;  // what a score has to beat to enter it
  void *kept, *labels;
};

constexpr int kChunk = 1024;  // the candidates that CUDA sorts at a time

template <class Box>
struct CudaScratch {
  CudaScratch(const Settings& s, Workspace& space)
      : counts(space.take<int>(s.batch * (1 + s.pools()))),
        pooled(space.take<uint64_t>(s.top_k > 0 ? s.batch * s.candidates() : 0)),
        finalists(space.take<uint64_t>(s.batch * s.finalists())),
        kept(space.take<nms::Entry<Box>>(s.batch * s.slots)),
        chunk(space.take<uint64_t>(s.slots > kChunk ? s.batch * kChunk : 0)),
        suppressed(space.take<bool>(s.slots > kChunk ? s.batch * kChunk : 0)) {}

  int* counts;  // of each image's finalists, and then of each image's pools
  uint64_t *pooled, *finalists;
  nms::Entry<Box>* kept;
  uint64_t* chunk;   // the sorted keys with which the next turn starts
  bool* suppressed;  // for each of those, by a box of an earlier turn
};

}  // namespace multiclass
}  // namespace opgraft
