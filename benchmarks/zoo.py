"""Models in plain PyTorch, which know nothing of opgraft."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .plain import make_mask, pyramid, tin_shift

FRAMES = 8


@dataclass
class Entry:
    model: nn.Module
    example: tuple[Tensor, ...]
    weights: str
    any_batch: bool = True

    @property
    def options(self) -> dict[str, Any]:
        return {"dynamic_shapes": ({0: "batch"},) if self.any_batch else None, "input_names": ["x"]}


def randomise(model: nn.Module) -> nn.Module:
    """A fresh norm is the identity, which would hide a wrong fold."""
    for norm in model.modules():
        if getattr(norm, "running_var", None) is not None and norm.weight is not None:
            for tensor in (norm.weight, norm.running_var):
                nn.init.uniform_(tensor, 0.6, 1.2)
            for tensor in (norm.bias, norm.running_mean):
                nn.init.normal_(tensor, std=0.1)
    return model


def _resnet(small: bool) -> Any:
    import timm

    if small:
        return randomise(timm.create_model("resnet10t", zero_init_last=False))
    return timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True)


def _images(count: int, small: bool, size: tuple[int, int] = (224, 224)) -> tuple[Tensor]:
    return (torch.randn(count, 3, *((64, 64) if small else size)),)


def resnet50(small: bool) -> Entry:
    return Entry(_resnet(small), _images(2, small), "pretrained")


class _Detector(nn.Module):
    def __init__(self, detr: nn.Module) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        result = self.detr(pixel_values=images)
        return result.logits, result.pred_boxes


def detr(small: bool) -> Entry:
    import transformers

    if small:
        backbone = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2]
        )
        sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 5}
        config = transformers.DetrConfig(
            backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes
        )
        model = randomise(transformers.DetrForObjectDetection(config))
    else:
        model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Entry(_Detector(model), _images(2, small, (384, 512)), "pretrained")


def _deformable(model: nn.Module) -> nn.Module:
    """Fresh attention samples fixed places with equal weights, and a fresh head is constant."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            nn.init.normal_(
                layer.weight, std=(2 if "offsets" in name else 1) / layer.in_features**0.5
            )
    return randomise(model)


def _deformable_detr(small: bool) -> Any:
    import transformers

    shrunk = {"d_model": 64, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 5}
    shrunk |= {"encoder_layers": 1, "decoder_layers": 2}
    stages = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    backbone = transformers.ResNetConfig(out_indices=[2, 3, 4], **(stages if small else {}))
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone, **(shrunk if small else {})
    )
    return _deformable(transformers.DeformableDetrForObjectDetection(config))


def deformable_detr(small: bool) -> Entry:
    return Entry(_Detector(_deformable_detr(small)), _images(2, small, (384, 512)), "random")


class _Encoder(nn.Module):
    def __init__(self, encoder: nn.Module, levels: list[tuple[int, int]], channels: int) -> None:
        super().__init__()
        self.encoder, self.levels = encoder, levels
        self.register_buffer("shapes", torch.tensor(levels))
        self.register_buffer("positions", torch.randn(1, sum(h * w for h, w in levels), channels))

    def forward(self, tokens: Tensor) -> Tensor:
        sizes = self.shapes.prod(1)
        return self.encoder(
            inputs_embeds=tokens,
            spatial_position_embeddings=self.positions,
            spatial_shapes=self.shapes,
            spatial_shapes_list=self.levels,
            level_start_index=sizes.cumsum(0) - sizes,
            valid_ratios=tokens.new_ones(tokens.shape[0], len(self.levels), 2),
        ).last_hidden_state


def deformable_encoder(small: bool) -> Entry:
    detr = _deformable_detr(small)
    model = _Encoder(
        detr.model.encoder, pyramid(*((6, 9) if small else (50, 84))), detr.config.d_model
    )
    return Entry(model, (torch.randn(2, *model.positions.shape[1:]),), "random")


def rt_detr(small: bool) -> Entry:
    import transformers

    config = transformers.RTDetrConfig()
    if small:
        backbone = transformers.RTDetrResNetConfig(
            embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=[2, 3, 4]
        )
        sizes = dict.fromkeys(
            ["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32
        )
        config = transformers.RTDetrConfig(
            backbone_config=backbone,
            encoder_in_channels=[8, 16, 16],
            decoder_in_channels=[32] * 3,
            decoder_layers=2,
            num_queries=5,
            **sizes,
        )
    model = transformers.RTDetrForObjectDetection(config)
    for layer in model.modules():  # the config's own scale fades to nothing, and all queries tie
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=1)
    # Its forward calls len() on a tensor, which fixes the batch size in torch's own export.
    return Entry(_Detector(_deformable(model)), _images(1, small, (480, 640)), "random", False)


def densenet121(small: bool) -> Entry:
    import torchvision

    model = (
        torchvision.models.DenseNet(8, (2, 2), 16) if small else torchvision.models.densenet121()
    )
    return Entry(randomise(model), _images(2, small), "random")


class TemporalShift(nn.Module):
    """From TSM: an eighth of the channels looks one frame ahead, and an eighth one frame back."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fold = channels // 8

    def forward(self, x: Tensor) -> Tensor:
        clips, fold = x.view(-1, FRAMES, *x.shape[1:]), self.fold
        out = torch.zeros_like(clips)
        out[:, :-1, :fold] = clips[:, 1:, :fold]
        out[:, 1:, fold : 2 * fold] = clips[:, :-1, fold : 2 * fold]
        out[:, :, 2 * fold :] = clips[:, :, 2 * fold :]
        return out.view_as(x)


class TemporalInterlace(nn.Module):
    """From TIN: a quarter of the channels moves by offsets and gates that it predicts."""

    def __init__(
        self, channels: int, shift: Callable[[Tensor, Tensor], Tensor] = tin_shift
    ) -> None:
        super().__init__()
        self.fold, self.shift = channels // 4, shift
        self.offsets = nn.Sequential(
            nn.Conv1d(self.fold, 1, 3, padding=1),
            nn.Linear(FRAMES, FRAMES),
            nn.ReLU(),
            nn.Linear(FRAMES, 2),
        )
        self.gates = nn.Conv1d(self.fold, 2, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        clips = x[:, : self.fold].reshape(-1, FRAMES, self.fold, x.shape[2] * x.shape[3])
        summary = clips.mean(3).transpose(1, 2)
        offset = 4 * (self.offsets(summary)[:, 0].sigmoid() - 0.5)
        offset = torch.cat([offset, -offset], 1)
        gate = (2 * self.gates(summary).sigmoid()).transpose(1, 2).repeat(1, 1, 2)

        whole = offset.floor()
        fraction = (offset - whole).repeat_interleave(self.fold // 4, 1)[:, None, :, None]
        near, far = self.shift(clips, whole.long()), self.shift(clips, whole.long() + 1)
        mixed = ((1 - fraction) * near + fraction * far) * gate.repeat_interleave(
            self.fold // 4, 2
        )[..., None]
        return torch.cat([mixed.reshape(-1, self.fold, *x.shape[2:]), x[:, self.fold :]], 1)


class _Video(nn.Module):
    def __init__(self, small: bool, temporal: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.net = _resnet(small)
        for block in [*self.net.layer1, *self.net.layer2, *self.net.layer3, *self.net.layer4]:
            block.conv1 = nn.Sequential(temporal(block.conv1.in_channels), block.conv1)

    def forward(self, clips: Tensor) -> Tensor:
        return self.net(clips.flatten(0, 1)).view(clips.shape[0], FRAMES, -1).mean(1)


def _clips(small: bool) -> tuple[Tensor]:
    return (_images(2 * FRAMES, small, (160, 160))[0].unflatten(0, (2, FRAMES)),)


def tsm(small: bool) -> Entry:
    return Entry(_Video(small, TemporalShift), _clips(small), "pretrained ResNet-50")


def resnet_tin(small: bool) -> Entry:
    return Entry(
        _Video(small, TemporalInterlace), _clips(small), "pretrained ResNet-50, random TIN layers"
    )


class GuidedAnchoringHead(nn.Module):
    """GA-RetinaNet's last layers: classes and boxes, only where an anchor is likely."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.location = nn.Conv2d(channels, 1, 1)
        self.classes = nn.Conv2d(channels, 80, 3, padding=1)
        self.boxes = nn.Conv2d(channels, 4, 3, padding=1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mask = self.location(features).sigmoid() >= 0.01
        return self.classes(features) * mask, self.boxes(features) * mask


def guided_anchoring(small: bool) -> Entry:
    """The features are made so that the location layer fires on 10% of the cells, in blobs."""
    channels, height, width = (16, 12, 20) if small else (256, 100, 168)
    head, features = GuidedAnchoringHead(channels), torch.randn(2, channels, height, width)
    with torch.no_grad():
        active = torch.stack([make_mask(height, width, 0.1, blobs=True) for _ in features])
        missing = torch.where(active, -2.0, -7.0) - head.location(features)
        direction = head.location.weight[0] / head.location.weight.square().sum()
        features += missing * direction
    return Entry(head, (features,), "random")


MODELS = [
    resnet50,
    detr,
    densenet121,
    tsm,
    resnet_tin,
    guided_anchoring,
    deformable_detr,
    deformable_encoder,
    rt_detr,
]
