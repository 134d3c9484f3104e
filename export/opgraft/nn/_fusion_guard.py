"""Stops other libraries from rebuilding or folding a fused norm as if it were a plain one.

Utilities find batch norms by their base class, and torch has no hook by which a norm could object.
Those that only reset, freeze or count norms are right for ours. Those that replace a norm, or fold
it into a convolution, would drop its activation. Only the second kind reads `eps`, so that is where
they are recognised, by their names and by the attributes that they use.
"""

import re
from types import FrameType
from typing import Any

_REBUILDS = re.compile(r"_*(convert|revert|fuse|fold|freeze|efficient_conv_bn)")


def _rebuilds_norms(reader: FrameType) -> bool:
    code = reader.f_code
    if _REBUILDS.match(code.co_name):
        return True
    callers_names = reader.f_back.f_code.co_names if reader.f_back else ()
    return "running_var" in code.co_names and "_BatchNorm" in code.co_names + callers_names


def refuse_lossy_reader(norm: Any, reader: FrameType) -> None:
    """`reader` is reading `norm.eps`. If it also reads `activation`, it knows our norms."""
    name, synchronises = reader.f_code.co_name, "sync" in reader.f_code.co_name
    if norm.activation is not None:
        lost = f"activation={norm.activation!r}"
    elif norm.mode != "spatial":
        lost = f"mode={norm.mode!r}"
    elif synchronises and getattr(norm, "stats_mode", None):
        lost = f"stats_mode={norm.stats_mode!r}"
    else:
        return
    if "activation" in reader.f_code.co_names or not _rebuilds_norms(reader):
        return
    way_out = (
        "call opgraft.nn.convert_sync_batchnorm in its place"
        if synchronises
        else "keep this module out of its reach, or use a plain norm and a separate activation"
    )
    raise TypeError(
        f"{reader.f_globals.get('__name__')}.{name} takes opgraft's {type(norm).__name__} for a "
        f"plain batch norm, and would lose its {lost}; {way_out}"
    )
