"""Runs an engine on PyCUDA's arrays and stream, with no copy between PyCUDA and the engine.

Usage: python examples/pycuda_runner.py MODEL.engine INPUT.npy
"""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (the context that TensorRT and ONNX Runtime share)
from pycuda import driver, gpuarray

import opgraft


def main(model: str, input_file: str) -> None:
    runner = opgraft.load(model, device="cuda")
    stream = driver.Stream()
    feeds = {runner.inputs[0].name: gpuarray.to_gpu_async(np.load(input_file), stream=stream)}

    # A first run shows the outputs' shapes. Later ones write straight into our own arrays.
    first = runner.run(feeds, stream=stream)
    outputs = {name: gpuarray.empty(array.shape, array.dtype) for name, array in first.items()}
    runner.run(feeds, outputs=outputs, stream=stream)
    stream.synchronize()
    for name, array in outputs.items():
        print(f"{name}: shape {array.shape}, mean {array.get().mean():.6g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
