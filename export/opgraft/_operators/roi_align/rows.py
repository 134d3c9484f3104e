"""Each box is pooled from the one image that its first number names."""

from .jumps import JUMPS

NUMBERED = dict.fromkeys(JUMPS, "boxes")
