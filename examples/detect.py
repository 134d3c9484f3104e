"""Exports DETR with our NMS in the graph, and draws what the file finds in a picture."""

import argparse
import logging
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from transformers import DetrForObjectDetection

import opgraft
from opgraft import ops

LONGER_SIDE = 640
SLOTS = 20


class Detector(torch.nn.Module):
    """From RGB pixels to SLOTS boxes as fractions of the picture, of which `count` are real."""

    def __init__(self) -> None:
        super().__init__()
        self.detr = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        found = self.detr(pixel_values=((pixels - self.mean) / self.std).permute(2, 0, 1)[None])
        scores, labels = found.logits[0].softmax(1)[:, :-1].max(1)
        centres, sizes = found.pred_boxes[0].split(2, 1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
        kept, count = ops.nms_padded(boxes, scores, 0.5, SLOTS, labels=labels, score_threshold=0.7)
        return {
            "boxes": boxes[kept],
            "scores": scores[kept],
            "labels": labels[kept],
            "count": count,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="by default, scikit-image's cup of coffee")
    parser.add_argument("--folder", type=Path, default=Path("build/detect"))
    options = parser.parse_args()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    picture = (
        Image.open(options.picture) if options.picture else Image.fromarray(skimage.data.coffee())
    )
    picture = ImageOps.contain(ImageOps.exif_transpose(picture).convert("RGB"), (LONGER_SIDE,) * 2)
    pixels = np.array(picture)

    model = Detector()
    report = opgraft.to_onnx(model, torch.from_numpy(pixels), options.folder / "detr.onnx")
    print(f"{report.path} has {report.nodes}")
    found = opgraft.load(report.path).run({"pixels": pixels})

    pen = ImageDraw.Draw(picture)
    for i in range(found["count"]):
        box = (found["boxes"][i] * (picture.size * 2)).round().astype(int).tolist()
        text = f"{model.detr.config.id2label[found['labels'][i]]} {found['scores'][i]:.2f}"
        print(f"{text} at {box}")
        pen.rectangle(box, outline="cyan", width=2)
        pen.text(
            (box[0] + 5, box[1] + 3),
            text,
            "cyan",
            font_size=16,
            stroke_width=2,
            stroke_fill="black",
        )
    picture.save(options.folder / "boxes.png")
    print(f"Drawn in {options.folder / 'boxes.png'}")


if __name__ == "__main__":
    main()
