"""Every case runs on every back end and in every dtype, against the reference in float64."""

import pytest

from opgraft import testing


def pair(*shape):
    return lambda: [testing.randn(*shape), testing.randn(*shape)]


# Each letter makes an axis dynamic in the ONNX node and in the plugin.
operator = testing.Operator("my_op", package="my_op", axes=["nc", "nc"])
operator.case("small", pair(3, 5), sharpness=1.5)
operator.case("many_blocks", pair(7, 33, 31))
operator.case("empty", pair(0, 4))
operator.bad("shapes", lambda: [testing.randn(3, 5), testing.randn(3, 4)], "gate of shape")
operator.bad("sharpness", pair(3, 5), "sharpness to be at least 0", sharpness=-1.0)


@pytest.mark.parametrize("check", testing.checks(operator), ids=str)
def test_operator(check):
    check()
