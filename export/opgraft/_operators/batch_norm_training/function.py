"""The kernels that batch norm trains with. It has the public functions."""

from ..._torch.binding import define

moments = define(__name__, "batch_norm_moments")
backward_sums = define(__name__, "batch_norm_backward_sums")
backward_data = define(__name__, "batch_norm_backward_data")
