"""Small models that tests export."""

import torch

from opgraft import nn, ops

DYNAMIC = ({0: "batch", 3: "height", 4: "width"},)
PROFILE = {"x": [(1, 4, 3, 4, 4), (2, 4, 3, 9, 7), (3, 4, 3, 16, 16)]}


def clip(batch=2, height=9, width=7):
    return torch.randn(batch, 4, 3, height, width)


class Everything(torch.nn.Module):
    """Calls every operator, with nothing left at zero or one."""

    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm(8, activation="relu")
        self.shift, self.interlace = nn.TINShift(), nn.TemporalInterlace(4)
        self.merge = nn.BatchNorm(8, affine=False, activation="silu")
        self.head = nn.MaskedConv2d(8, 5, 3, padding=1, bias=False)
        self.register_buffer("distances", torch.tensor([[1, -2]]))
        self.register_buffer("positions", torch.tensor([[0, 1, 2], [2, 0, 1]]))
        for norm in (self.norm, self.merge):
            for tensor in norm.state_dict().values():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5)

    def forward(self, x):
        n, t, _, h, w = x.shape
        frames = x.flatten(0, 1)
        y = self.norm(self.stem(frames))
        z = self.shift(y.view(n, t, 8, h * w), self.distances.expand(n, 2))
        z = self.interlace(z, z.mean((1, 3))[:, :2] + 0.3, z.mean(3)[..., 2:4] + 1)
        z = self.merge(z.view_as(y), y)
        rows, cols = self.positions
        columns = ops.masked_im2col(z[:1], rows, cols, (3, 1), padding=(1, 0))
        return self.head(z, frames[:, 0] > 0), ops.masked_col2im(columns, rows, cols, (h, w))


def amplifier(gain, last=None):
    """Its middle layer gives 300 * gain times the input."""
    layers = [torch.nn.Linear(4, 4, bias=False) for _ in range(3)]
    for layer, scale in zip(layers, (gain, 300, 1e-4), strict=True):
        layer.weight.data = scale * torch.eye(4)
    return torch.nn.Sequential(*layers[:2], last or layers[2])
