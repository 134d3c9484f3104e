"""ONNX's own `DeformConv`."""

from ...graph._passes._builder import Builder
from ...graph._report import Miss
from .foreign import deformable

NAME = "deformable convolution"
NEEDS = ROOT = "DeformConv"


def apply(new: Builder) -> str:
    (input, weight, offset, bias, mask), attrs = new.inputs(5), new.old.attributes
    if 4 not in (len(new.shapes.dims(each) or ()) for each in (input, weight, offset)):
        raise Miss("it is not known to have two spatial axes")
    new.require_dtype(input)
    (output,) = deformable(
        new,
        (input, offset, weight, mask, bias),
        strides=attrs.get_ints("strides", [1, 1]),
        pads=attrs.get_ints("pads", [0] * 4),
        dilations=attrs.get_ints("dilations", [1, 1]),
        groups=attrs.get_int("group", 1),
        offset_groups=attrs.get_int("offset_group", 1),
    )
    new.replace(new.old.outputs[0], output)
    return "our node in place of ONNX's"
