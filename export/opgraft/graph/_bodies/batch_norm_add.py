from ._activation import ACTIVATION
from .batch_norm import NORMALISE

BODY = f"""
    {NORMALISE}
    normalised = Add (scaled, shift)
    real_residual = Cast <to = 1> (residual)
    linear = Add (normalised, real_residual)
    {ACTIVATION}
    output = CastLike (activated, input)
"""
