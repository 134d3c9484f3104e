"""What can be counted of each CUDA kernel with no GPU. These are counts, and not times.

Instructions come from the machine code of the kernel's hot part. Bytes and launches come from a
small fp16 workload on the simulator, where this module has to run.
"""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opgraft._core.libraries import core_library
from opgraft._core.native import library
from opgraft.testing import _gpu, simulator

from .machine_code import HotPart, demangled, kernels

_WIDE_LOAD, _WIDE_STORE = r"LDG\S*\.128", r"STG\S*\.128"


@dataclass(frozen=True)
class Unit:
    """A piece of work, which the hot part does once for every `per` of the instruction `mark`."""

    name: str
    mark: str
    per: int = 1


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    inputs: Sequence[NDArray[Any] | None]
    attrs: Sequence[Any]
    kernel: str  # matches the launch that does the work
    unit: Unit


@dataclass(frozen=True)
class Counts:
    name: str
    instructions: int
    unit: str
    divergent_branches: int
    narrow_stores: int
    bytes_moved: int
    bytes_of_tensors: int
    launches: int  # and fills

    def __str__(self) -> str:
        return (
            f"{self.name}\n  {self.instructions} instructions for {self.unit}, among them "
            f"{self.divergent_branches} divergent branches and {self.narrow_stores} narrow stores\n"
            f"  {self.bytes_moved / self.bytes_of_tensors:.2f} x the bytes of its tensors, "
            f"{self.launches} launches"
        )


def workloads() -> Iterator[Workload]:
    random = np.random.default_rng(0)

    def data(*shape: int) -> NDArray[Any]:
        return random.standard_normal(shape).astype("float16")

    def real(*shape: int) -> NDArray[Any]:
        return random.random(shape, "float32")

    def boxes(count: int, extent: int, side: int) -> NDArray[Any]:
        corners = real(count, 2) * (extent - 2 * side)
        return np.hstack([corners, corners + side * (1 + real(count, 2))])

    stored, loaded = Unit("16 bytes written", _WIDE_STORE), Unit("16 bytes read", _WIDE_LOAD)
    sample, products = Unit("a sample of 8 channels", _WIDE_LOAD, 4), Unit("32 HMMA", "HMMA", 32)

    clip, shifts = data(1, 8, 16, 3136), np.array([[-1, 0, 1, 2]], "int32")
    yield Workload("TIN shift", "tin_shift", [clip, shifts], [], "shift_runs", stored)
    inputs, frames = [clip, real(1, 4), real(1, 8, 4)], Unit("four frames", "F2FP", 16)
    yield Workload("Interlace", "temporal_interlace", inputs, [0], "interlace_forward", frames)

    for layout, shape, last in [
        ("56x56 planes", (2, 64, 56, 56), 0),
        ("7x7 planes", (128, 64, 7, 7), 0),
        ("channels last", (2, 56, 56, 64), 1),
    ]:
        x, statistics, attrs = data(*shape), [real(64)] * 4, [1e-5, 0, last, 1]
        name = f"Norm + ReLU, {layout}"
        yield Workload(name, "batch_norm", [x, *statistics], attrs, "map_", stored)
        name = f"Norm + residual + ReLU, {layout}"
        yield Workload(name, "batch_norm_add", [x, x, *statistics], attrs, "map_", stored)
        name = f"Norm's moments, {layout}"
        yield Workload(name, "batch_norm_moments", [x], attrs[:3], "reduce_", loaded)

    x, weight, window = data(1, 256, 8, 16), data(128, 256, 3, 3), [[1, 1], [1] * 4, [1, 1], 1, 0]
    inputs = [x, np.ones((1, 8, 16), "int32"), weight, data(128)]
    yield Workload("Masked conv", "masked_conv2d", inputs, window, "gather_gemm", products)
    inputs = [x, real(1, 18, 8, 16), weight, real(1, 9, 8, 16), data(128)]
    yield Workload(
        "Deformable conv", "deform_conv2d", inputs, [*window, 1], "gather_gemm", products
    )

    levels = np.array([[16, 24], [8, 12], [4, 6], [2, 3]])
    sizes = levels.prod(1)
    inputs = [data(1, sizes.sum(), 8, 32), levels, sizes.cumsum() - sizes]
    inputs += [real(1, 300, 8, 4, 4, 2), real(1, 300, 8, 4, 4)]
    yield Workload("Deformable attention", "ms_deform_attn", inputs, [], "attend<", sample)

    x, regions = data(1, 256, 32, 32), np.hstack([np.zeros((16, 1), "float32"), boxes(16, 32, 8)])
    attrs = [7, 7, 1.0, 2, 1, 0, 0]
    yield Workload("RoI align", "roi_align", [x, regions], attrs, "pool_boxes", sample)
    inputs = [x, regions, real(16, 2, 7, 7)]
    attrs = [7, 7, 1.0, 2, 0, 0.1]
    yield Workload("Deformable RoI pool", "deform_roi_pool", inputs, attrs, "pool_boxes", sample)
    inputs = [data(1, 256, 8, 8), data(1, 25, 16, 16)]
    yield Workload("CARAFE", "carafe", inputs, [5, 1, 2, 0], "reassemble", loaded)
    anchors = np.concatenate([real(1, 32, 32, 2) * 32, real(1, 32, 32, 3) * 3], 3)
    name, attrs = "Rotated feature align", [1.0, 5, 0]
    yield Workload(name, "rotated_feature_align", [x, anchors], attrs, "refine<", sample)

    inputs, pair = [boxes(1000, 1000, 50)[None], real(1, 1000), None], Unit("a pair", "FCHK")
    name, attrs = "NMS of 1,000 boxes", [0.5, -math.inf, -1]
    yield Workload(name, "nms_padded", inputs, attrs, "compare<", pair)
    inputs = [boxes(200, 1000, 50)[None, :, None], real(1, 200, 20), None, None]
    name, attrs = "Multi-class NMS", [0.5, 0.5, 100, 0, 0, 0]
    yield Workload(name, "multiclass_nms", inputs, attrs, "suppress<", pair)

    frame = random.integers(256, size=(1, 360, 768, 3), dtype="uint8")  # 4K's share of 640x640
    inputs = [frame, real(0, 107, 128), real(0, 0, 0, 0, 0), data(3), real(3), real(3)]
    attrs, tap = [2, 0], Unit("a tap", r"LDS\.U8", 3)
    yield Workload("Resize, as Pillow", "resize_picture", inputs, attrs, "smooth_", tap)

    table = np.maximum(random.integers(-128, 128, (1, 128, 27), "int32"), -1)
    inputs = [data(1, 128, 64), table, data(128, 3, 3, 3, 64), None, real(128), real(128), None]
    yield Workload("Sparse conv", "sparse_conv3d", inputs, [1], "gather_gemm", products)


def count(work: Workload) -> Counts:
    with simulator.watching(architecture=90) as record:
        outputs = _gpu.launch(library().ops[work.op], work.inputs, work.attrs)
    launched = {demangled(each.kernel) for each in record.launches}
    (name,) = (each for each in launched if work.kernel in each)
    hot = HotPart.of(kernels(core_library(), 90)[1][name], work.unit.mark)
    fills = sum(calls for function, calls in record.calls.items() if "Memset" in function)
    return Counts(
        work.name,
        round(len(hot.instructions) * work.unit.per / hot.marks),
        work.unit.name,
        hot.count(r"\bBSSY\b"),
        hot.count(r"\bSTG\b") - hot.count(_WIDE_STORE),
        record.accessed_bytes,
        sum(each.nbytes for each in (*work.inputs, *outputs) if each is not None),
        len(record.launches) + fills,
    )


def crowded_nms() -> tuple[int, int]:
    """How many of YOLOX's 8,400 boxes are kept, and the instructions that run one after another.

    Those are a warp's, in the busiest block of each launch. All the boxes have one class.
    """
    random = np.random.default_rng(0)
    corners = random.random((1, 8400, 1, 2), "float32") * 620
    boxes = np.concatenate([corners, corners + 8 + 12 * random.random(corners.shape, "float32")], 3)
    inputs = [boxes, random.random((1, 8400, 1), "float32"), None, None]
    with simulator.watching(architecture=90) as record:
        *_, kept = _gpu.launch(library().ops["multiclass_nms"], inputs, [0.7, 0.0, 8400, 0, 0, 0])
    return int(kept.numpy()[0]), record.in_busiest_blocks


if __name__ == "__main__":
    found = [count(work) for work in workloads()]
    print(*found, sep="\n", file=sys.stderr)
    crowded = "Multi-class NMS that keeps {:,} of 8,400 boxes\n  {:,} instructions in a row"
    print(crowded.format(*crowded_nms()), file=sys.stderr)
    print(json.dumps([asdict(each) for each in found]))
