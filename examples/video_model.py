"""A video model on a pretrained ResNet-18. The temporal layers and the head are untrained.

Export it with: opgraft export examples/video_model.py:build -o video.onnx --dynamic clips:0=batch
"""

import numpy as np
import skimage.data
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from opgraft import nn, ops

FRAMES, SIZE = 8, 224
PICTURES = ("chelsea", "coffee")  # photographs that ship with scikit-image


class Shifted(torch.nn.Module):
    """Before a layer, an eighth of the channels moves a frame on, and an eighth a frame back."""

    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.shift, self.layer = nn.TINShift(), layer
        self.register_buffer(
            "distances", torch.tensor([[1, -1, 0, 0, 0, 0, 0, 0]], dtype=torch.int32)
        )

    def forward(self, x: Tensor) -> Tensor:
        clips = x.flatten(2).unflatten(0, (-1, FRAMES))
        return self.layer(self.shift(clips, self.distances.expand(clips.shape[0], -1)).view_as(x))


class Interlaced(torch.nn.Module):
    """Before a layer, a quarter of the channels moves by offsets and gates read from the clip."""

    def __init__(self, layer: torch.nn.Conv2d) -> None:
        super().__init__()
        self.layer, self.channels = layer, layer.in_channels // 4
        self.offsets, self.gates = (torch.nn.Linear(self.channels, 4) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        clips = x.flatten(2).unflatten(0, (-1, FRAMES))
        summary = clips[:, :, : self.channels].mean(3)
        offset, gate = 2 * self.offsets(summary.mean(1)).tanh(), 2 * self.gates(summary).sigmoid()
        mixed = ops.temporal_interlace(clips, offset, gate, channels=self.channels)
        return self.layer(mixed.view_as(x))


class MaskedHead(torch.nn.Module):
    """Predicts only where the features are unusually strong for their frame."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.conv = nn.MaskedConv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm(channels, activation="relu")
        self.predict = nn.MaskedConv2d(channels, classes, 3, padding=1)
        for tensor in (self.norm.weight, self.norm.running_var):
            torch.nn.init.uniform_(tensor, 0.5, 1.5)
        for tensor in (self.norm.bias, self.norm.running_mean):
            torch.nn.init.normal_(tensor, std=0.1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        strength = features.mean(1)
        mask = strength > strength.mean((1, 2), keepdim=True) + strength.std((1, 2), keepdim=True)
        return self.predict(self.norm(self.conv(features, mask), features), mask), mask


class VideoModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
        for block in (net.layer1[1], net.layer2[1], net.layer3[1]):
            block.conv1 = Shifted(block.conv1)
        net.layer4[1].conv1 = Interlaced(net.layer4[1].conv1)
        self.head = MaskedHead(256, 80)

    def forward(self, clips: Tensor) -> dict[str, Tensor]:
        """`clips` is [N, 8, 3, H, W]."""
        net = self.backbone
        x = net.maxpool(net.act1(net.bn1(net.conv1(clips.flatten(0, 1)))))
        features = net.layer3(net.layer2(net.layer1(x)))
        logits = net.forward_head(net.layer4(features)).unflatten(0, (-1, FRAMES)).mean(1)
        scores, mask = self.head(features)
        return {"logits": logits, "scores": scores, "mask": mask}


def make_clip(picture: str) -> Tensor:
    """A camera pan across a photograph, normalised as for ImageNet."""
    image = torch.from_numpy(getattr(skimage.data, picture)()).permute(2, 0, 1)[None] / 255
    width = SIZE * image.shape[3] // image.shape[2]
    image = F.interpolate(image, (SIZE, width), mode="bilinear", antialias=True)[0]
    starts = np.linspace(0.3, 0.7, FRAMES) * (width - SIZE)
    frames = torch.stack([image[:, :, start : start + SIZE] for start in starts.astype(int)])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return (frames - mean) / std


def build() -> tuple[VideoModel, tuple[Tensor]]:
    torch.manual_seed(0)
    return VideoModel().eval(), (torch.stack([make_clip(picture) for picture in PICTURES]),)
