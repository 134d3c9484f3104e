"""The CUDA kernels' counts do not grow. docs/reference/cuda-counts.md says what each of them is."""

import subprocess

import pytest

from benchmarks import counts, machine_code
from opgraft._core.libraries import core_library
from opgraft.testing import _gpu as gpu

from ..support import native

# The most instructions, bytes moved over the tensors' bytes, and launches. The first leaves room
# for another version of nvcc.
LIMITS = {
    "TIN shift": (129, 1.07, 1),
    "Interlace": (238, 1.15, 1),
    "Norm + ReLU, 56x56 planes": (70, 1.01, 1),
    "Norm + residual + ReLU, 56x56 planes": (108, 1.01, 1),
    "Norm's moments, 56x56 planes": (156, 1.05, 1),
    "Norm + ReLU, 7x7 planes": (60, 1.26, 1),
    "Norm + residual + ReLU, 7x7 planes": (90, 1.18, 1),
    "Norm's moments, 7x7 planes": (83, 1.33, 2),
    "Norm + ReLU, channels last": (60, 1.25, 1),
    "Norm + residual + ReLU, channels last": (90, 1.17, 1),
    "Norm's moments, channels last": (83, 1.19, 2),
    "Masked conv": (96, 5.23, 4),
    "Deformable conv": (151, 6.61, 2),
    "Sparse conv": (96, 3.3, 2),
    "Deformable attention": (106, 10.66, 1),
    "RoI align": (177, 8.87, 2),
    "Deformable RoI pool": (177, 9.02, 2),
    "CARAFE": (58, 16.84, 2),
    "Rotated feature align": (183, 12.25, 2),
    "Resize, as Pillow": (10, 1.3, 1),
    "NMS of 1,000 boxes": (50, 13.11, 2),
    "Multi-class NMS": (50, 4.78, 3),
}


@pytest.mark.gpu
@pytest.mark.parametrize("work", list(counts.workloads()), ids=lambda work: work.name)
def test_a_count_does_not_grow(work):
    gpu.need_simulator()
    if not (cuobjdump := native.tool("cuobjdump")):
        pytest.skip("cuobjdump is not installed")
    if "sm_90" not in subprocess.check_output([cuobjdump, "-lelf", core_library()], text=True):
        pytest.skip("the limits are for sm_90, which was not built")
    found, (instructions, traffic, launches) = counts.count(work), LIMITS[work.name]
    assert 0 < found.instructions <= instructions
    assert 0.9 <= found.bytes_moved / found.bytes_of_tensors <= traffic
    assert 0 < found.launches <= launches
    assert found.narrow_stores == 0
    if work.kernel in ("gather_gemm", "attend<", "pool_boxes", "reassemble", "refine<"):
        assert found.divergent_branches == 0


def test_the_hot_part_is_the_innermost_loop_with_the_most_marks():
    code = ["MOV", "HMMA", "HMMA", "IADD", "HMMA", "@P0 BRA 0x30", "@P1 BRA 0x10", "EXIT"]
    listing = "\n".join(f"  /*{16 * i:04x}*/  {text} ;" for i, text in enumerate(code))
    assert machine_code.HotPart.of(listing, "HMMA") == machine_code.HotPart(code[3:6], 1)
    assert machine_code.HotPart.of(listing, "EXIT").instructions == ["MOV", "EXIT"]


@pytest.mark.gpu
@pytest.mark.more
def test_nms_that_keeps_thousands_spreads_over_blocks():
    gpu.need_simulator()
    kept, instructions = counts.crowded_nms()
    assert kept > 8000
    assert 0 < instructions <= 3e6
