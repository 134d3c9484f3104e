"""Changes one attribute, constant or order of inputs in an ONNX model."""

import onnx
from onnx import numpy_helper


def _changed(numbers, random):
    numbers, first, second = list(numbers), *(random.randrange(len(numbers)) for _ in range(2))
    if first == second:
        numbers[first] = (
            numbers[first] - 1 if numbers[first] > 99 else numbers[first] + random.choice([-1, 1])
        )
    numbers[first], numbers[second] = numbers[second], numbers[first]
    return numbers


def _mutate(node, random):
    attr = random.choice([*node.attribute, None])
    if attr is None:
        node.input[:] = random.sample(list(node.input), len(node.input))
    elif attr.type == attr.TENSOR:
        array = numpy_helper.to_array(attr.t).copy()
        array.flat = _changed(array.flat, random)
        attr.t.CopyFrom(numpy_helper.from_array(array))
    elif attr.type == attr.INTS:
        attr.ints[:] = _changed(attr.ints, random)
    elif attr.type == attr.INT and attr.name != "to":
        (attr.i,) = _changed([attr.i], random)


def mutant(model, random):
    """Also gives a description of the mutation. Declared shapes are dropped, as they may change."""
    while True:
        changed = onnx.ModelProto()
        changed.CopyFrom(model)
        node = random.choice(changed.graph.node)
        before = node.SerializeToString()
        _mutate(node, random)
        if node.SerializeToString() != before:
            del changed.graph.value_info[:]
            for size in changed.graph.output[0].type.tensor_type.shape.dim:
                size.Clear()
            return changed, str(node)
