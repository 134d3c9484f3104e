"""The size to which torchvision resizes a picture that keeps its proportions.

It is `int(side * (target / reference))` in float64, which is sometimes one less than the exact
quotient: a side of 800 can come out as 799. Runtimes compute sizes in integers only. So for a
dynamic size, the two roundings of float64 are worked out in int64.
"""

import torch
from torch import Tensor


def fixed(height: int, width: int, min_size: int, max_size: int) -> tuple[int, int]:
    scale = min(min_size / min(height, width), max_size / max(height, width))
    return int(height * scale), int(width * scale)


def _power_of_two_within(values: Tensor) -> Tensor:
    """Each value apart, as TensorRT computes sizes with tensors of one axis only."""
    powers = torch.tensor([2**each for each in range(31)])
    fitting = (powers.where(powers <= value, 1) for value in values.split(1))
    return torch.cat([each.amax(0, keepdim=True) for each in fitting])


def dynamic(sides: Tensor, min_size: int, max_size: int) -> Tensor:
    """`fixed`, of an int64 height and width below 65,536, for a scale below 32,768."""
    short, long = sides[:1].minimum(sides[1:]), sides[:1].maximum(sides[1:])
    by_short = long * min_size <= short * max_size
    target, reference = torch.where(by_short, min_size, max_size), short.where(by_short, long)
    exact = sides * target // reference

    # The scale keeps 53 bits. What it drops is `rest / reference` of its last bit.
    leading = _power_of_two_within(target * 2**16 // reference)
    first_bits = target * 2**32 // leading
    rest = first_bits % reference * 2**36 % reference
    # A whole product falls short if the scale was rounded down by more than half its last bit.
    is_whole = exact * reference == sides * target
    is_felt = sides * rest * leading > _power_of_two_within(exact - 1) * reference * 2**15
    return exact.where(~(is_whole & (2 * rest < reference) & is_felt), exact - 1)
