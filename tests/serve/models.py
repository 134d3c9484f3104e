"""Tiny ONNX files, each with one trait that matters to a server."""

import ml_dtypes
import numpy as np
import onnx

TYPES = {
    "BOOL": ("bool", bool),
    **{f"INT{bits}": (f"int{bits}", f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": (f"uint{bits}", f"uint{bits}") for bits in (8, 16, 32, 64)},
    "FP16": ("float16", np.float16),
    "BF16": ("bfloat16", ml_dtypes.bfloat16),
    "FP32": ("float", np.float32),
    "FP64": ("double", np.float64),
    "BYTES": ("string", object),
}

GRAPHS = {
    **{
        datatype: f"({name}[n, m] x) => ({name}[n, m] y) {{ y = Identity(x) }}"
        for datatype, (name, _) in TYPES.items()
    },
    "double": "(float[n, m] x) => (float[n, m] y) { y = Add(x, x) }",
    "pair": """(float[n, 3] a, float[n, 3] b) => (float[n, 3] sum, float[n] dot) {
        one = Constant<value_ints = [1]>()
        sum = Add(a, b)
        product = Mul(a, b)
        dot = ReduceSum<keepdims = 0>(product, one)
    }""",
    "scalar": "(float x) => (float y) { y = Neg(x) }",
    # An index past the table fails inside the runtime, and so fails its whole batch.
    "lookup": """(int64[n, m] x) => (float[n, m] y) <float[4] table = {10, 11, 12, 13}> {
        y = Gather(table, x)
    }""",
    # Each row gives two, as a clip gives its frames.
    "frames": """(float[n, 2, 3] x) => (float[f, 3] y) <int64[2] shape = {-1, 3}> {
        y = Reshape(x, shape)
    }""",
    # It answers a few bytes with as many floats as they say.
    "zeros": "(int64[1] x) => (float[n] y) { y = ConstantOfShape(x) }",
}


def write(folder, name, graph=None):
    text = f'<ir_version: 10, opset_import: ["": 21]> graph {graph or GRAPHS[name]}'
    onnx.save(onnx.parser.parse_model(text), folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def extremes(datatype):
    """[2, 3], with values that a careless conversion would change."""
    dtype = np.dtype(TYPES[datatype][1])
    if dtype.kind in "iu":
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1, 0, 1, 2]
    elif dtype.kind == "b":
        values = [True, False, False, True, True, False]
    elif dtype.kind == "O":
        values = [text.encode() for text in ("", "a b", '"[{\\', "猫", "\n", "x" * 300)]
    else:
        info = ml_dtypes.finfo(dtype)
        values = [info.min, info.max, info.smallest_subnormal, 1 + info.eps, 0.1, -0.0]
    return np.array(values, dtype).reshape(2, 3)
