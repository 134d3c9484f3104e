"""ONNX Runtime 1.24 refuses a body whose Pad is fed by `value_ints`, as four once were."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import opgraft
from opgraft._native import library
from opgraft._onnx import bodies
from opgraft._onnx.old_bodies import mend_old_bodies
from opgraft.testing._case import assert_close

STORED = Path(__file__).with_name("stored") / "version_1_detection.onnx"


def pads_fed_by_lists(function):
    lists = {
        node.output[0]
        for node in function.node
        if node.op_type == "Constant" and node.attribute[0].name == "value_ints"
    }
    return [node for node in function.node if node.op_type == "Pad" and lists & set(node.input)]


def assert_stored_results(run, names):
    arrays = np.load(STORED.with_suffix(".npz"))
    results = run({name: arrays[name] for name in names})
    assert len(results) == 6
    for name, result in results.items():
        assert_close(result, arrays[name], 1e-5)


@pytest.mark.parametrize("op", library().onnx_ops.values(), ids=lambda op: op.name)
def test_no_body_feeds_a_pad_with_a_list(op):
    assert pads_fed_by_lists(bodies.body(op, 18)) == []


def test_old_bodies_are_mended_only_where_they_must_be():
    model = onnx.load(STORED)
    assert not mend_old_bodies(model, "1.25.0")
    assert [bool(pads_fed_by_lists(function)) for function in model.functions] == [True] * 4
    assert mend_old_bodies(model, "1.24.4")
    assert not any(map(pads_fed_by_lists, model.functions))
    assert not mend_old_bodies(model, "1.24.4")

    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    names = [value.name for value in model.graph.output]
    assert_stored_results(
        lambda feeds: dict(zip(names, session.run(names, feeds), strict=True)),
        [value.name for value in model.graph.input],
    )


@pytest.mark.parametrize("kernels", ["all", "none"])
def test_the_stored_file_loads(kernels):
    runner = opgraft.load(STORED, device="cpu", kernels=kernels)
    assert_stored_results(runner.run, [info.name for info in runner.inputs])
