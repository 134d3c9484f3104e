"""Lets ONNX Runtime 1.24 load the bodies that earlier files hold.

In those, a `Pad` takes its amounts from a `Constant` with `value_ints`. Inside a function, that
release reads such a constant as having no shape, and refuses the model.
"""

import numpy as np
import onnx
from onnx import numpy_helper

from .model import our_functions

_FIRST_THAT_LOADS_THEM = (1, 25)


def mend_old_bodies(model: onnx.ModelProto, onnxruntime_version: str) -> bool:
    """Makes those constants tensors, in place, if this release needs it. Says whether it did."""
    if tuple(map(int, onnxruntime_version.split(".")[:2])) >= _FIRST_THAT_LOADS_THEM:
        return False
    mended = False
    for function in our_functions(model).values():
        amounts = {name for n in function.node if n.op_type == "Pad" for name in n.input[1:2]}
        for node in function.node:
            if node.op_type != "Constant" or node.output[0] not in amounts:
                continue
            attr = node.attribute[0]
            if attr.name == "value_ints" and not attr.ref_attr_name:
                tensor = numpy_helper.from_array(np.array(attr.ints, np.int64))
                attr.CopyFrom(onnx.helper.make_attribute("value", tensor))
                mended = True
    return mended
