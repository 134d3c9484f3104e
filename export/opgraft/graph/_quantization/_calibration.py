"""Finds each tensor's range, one sample at a time."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._errors import InputError
from ...runtime._checking.sessions import Arrays, as_deployed
from ...runtime._checking.skeleton import Skeleton
from ...runtime._placement import WHERE_POSSIBLE

_PERCENTILE, _BINS = 99.99, 2048


def _clipped_peak(values: Any) -> float:
    """A collector's histogram grows without bound when a later sample is far larger than the
    first. So each sample has its own."""
    from onnxruntime.quantization.calibrate import HistogramCollector

    collector = HistogramCollector("percentile", True, _BINS, 128, _PERCENTILE, "same")
    with contextlib.redirect_stdout(io.StringIO()):
        collector.collect({"": np.append(values, np.float32(0))})  # bins start at the least value
        low, high, *_ = collector.compute_collection_result()[""]
    return float(max(-low, high)) or float(np.abs(values).max())


class Calibration:
    """It runs our kernels, which ONNX Runtime's own calibrators cannot load."""

    def __init__(self, skeleton: Skeleton, tensors: Sequence[str]) -> None:
        exposed, self._outputs = skeleton.exposing(tensors)
        self.runner = as_deployed(exposed, WHERE_POSSIBLE, None).start()
        self.peaks = dict.fromkeys(tensors, 0.0)

    def add(self, feeds: Arrays) -> None:
        results = self.runner.run(feeds)
        for name, output in self._outputs.items():
            values = results[output]
            largest = max(values.max(initial=0), -values.min(initial=0))
            if not np.isfinite(largest):
                raise InputError(f"it gives NaN or an infinity in {name}")
            if largest > self.peaks[name]:
                self.peaks[name] = max(self.peaks[name], _clipped_peak(values))
