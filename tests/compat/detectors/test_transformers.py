"""Hugging Face's detectors, from the library's own classes to engines."""

import json
import sys

import onnx
import pytest
import torch

import opgraft
from opgraft._onnx.pictures import CLASS_NAMES, PREPARATION

transformers = pytest.importorskip("transformers")

from benchmarks.families.transformers import CLASSES, FAMILIES, QUERIES  # noqa: E402

pytestmark = pytest.mark.more

# By family: its deformable attentions, and the number of detections that its processor gives.
DETECTORS = {
    "DETR": (0, QUERIES),
    "Conditional DETR": (0, 100),
    "Deformable DETR": (3, 100),
    "Two-stage Deformable DETR": (3, 100),
    "RT-DETR": (2, QUERIES),
    "RT-DETRv2": (2, QUERIES),
    "D-FINE": (2, QUERIES),
    "LW-DETR": (2, 100),
    "RF-DETR": (2, QUERIES),
}
EXPORTS = [(family, precision) for family in DETECTORS for precision in (None, "fp16")]


def model_and_images(family):
    subject = FAMILIES[family]()
    return subject.wrap().detector, subject.args[0]


def assert_deployable(report, attentions):
    assert sum(count for name, count in report.nodes.items() if "DeformAttn" in name) == attentions
    types = {node.op_type for node in onnx.load(report.path).graph.node}
    assert not types & {"GridSample", "NonZero"}


def assert_builds(path, shapes=None):
    pytest.importorskip("tensorrt_rtx")
    engine = path.with_suffix(".engine")
    opgraft.build_engine(path, engine, shapes=shapes, backend="tensorrt_rtx")
    assert engine.stat().st_size


@pytest.mark.parametrize("family", DETECTORS)
def test_it_predicts_as_the_library_does(family):
    detector, images = model_and_images(family)
    model, slots = opgraft.deployable(detector), DETECTORS[family][1]
    assert model.check_against_library(images).startswith(f"{2 * slots} detections agree")
    found = model(images)
    assert found["boxes"].shape == (2, slots, 4)
    assert (found["scores"].diff() <= 0).all()
    assert len(found["boxes"][0].round().unique(dim=0)) >= QUERIES // 2


@pytest.mark.parametrize("family", ["DETR", "RT-DETR"])
@pytest.mark.parametrize("slots", [3, QUERIES + 5])
def test_max_detections(family, slots):
    detector, images = model_and_images(family)
    model, count = opgraft.deployable(detector, max_detections=slots), min(slots, QUERIES)
    assert model.check_against_library(images).startswith(f"{2 * count} detections agree")
    found = model(images)
    assert found["count"].tolist() == [count] * 2
    assert found["labels"][:, count:].tolist() == [[-1] * (slots - count)] * 2
    assert not found["boxes"][:, count:].any()


@pytest.mark.parametrize(("family", "precision"), EXPORTS)
@pytest.mark.slow  # the README's test exports DETR
def test_an_export_from_one_image(family, precision, tmp_path):
    subject, path = FAMILIES[family](), tmp_path / "m.onnx"
    model, (images,) = subject.wrap(), subject.args
    options = {"dynamic_shapes": subject.dynamic_shapes, "precision": precision}
    if precision and family.startswith("Two-stage"):
        # Random weights give rough features, so at a photograph's size the rounding of a proposal
        # moves the scores by 1.7e-2, and the default tolerance refuses the file.
        options["tolerance"] = 3e-2
    report = opgraft.to_onnx(model, images[:1], path, **options)
    assert {check.shapes["images"][0] for check in report.checks} == {1, 2}
    assert sum("agree with the library's own prediction" in note for note in report.notes) == 2
    assert_deployable(report, DETECTORS[family][0])
    assert "len" not in vars(sys.modules[type(model.detector).__module__])
    metadata = {each.key: each.value for each in onnx.load(path).metadata_props}
    assert json.loads(metadata[CLASS_NAMES]) == [f"LABEL_{label}" for label in range(CLASSES)]
    assert metadata[PREPARATION] == model.preparation.to_json()
    assert_builds(path, subject.profile)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(
    ("family", "attentions"),
    [("Mask2Former", 2), ("Grounding DINO (its network alone, without deployable)", 3)],
)
def test_a_model_that_needs_no_adapter(family, attentions, precision, tmp_path):
    subject, path = FAMILIES[family](), tmp_path / "m.onnx"
    report = opgraft.to_onnx(subject.wrap(), subject.args, path, precision=precision)
    assert [check.kernels for check in report.checks] == ["none", "all"]
    assert_deployable(report, attentions)
    assert_builds(path)


def test_a_subclass_with_its_own_forward_is_refused():
    class Renamed(transformers.DetrForObjectDetection):
        pass

    class Flipping(transformers.DetrForObjectDetection):
        def forward(self, pixel_values, **options):
            return super().forward(pixel_values.flip(3), **options)

    detector, images = model_and_images("DETR")
    assert opgraft.deployable(Renamed(detector.config))(images)["count"].tolist() == [QUERIES] * 2
    with pytest.raises(opgraft.InputError, match="Flipping has its own forward"):
        opgraft.deployable(Flipping(detector.config))
    with pytest.raises(opgraft.InputError, match="does not know the detector DetrModel"):
        opgraft.deployable(detector.model)


def test_a_bare_detector_points_to_deployable(tmp_path):
    detector, images = model_and_images("DETR")
    report = opgraft.to_onnx(detector, images, tmp_path / "m.onnx", verify=False)
    assert "export opgraft.deployable(model)" in report.notes[-1]


def test_a_size_that_the_model_fixes_is_refused(tmp_path):
    subject, dims = FAMILIES["RT-DETR"](), ({2: "height", 3: "width"},)
    with pytest.raises(opgraft.InputError, match="make only the batch dynamic"):
        opgraft.to_onnx(subject.wrap(), subject.args, tmp_path / "m.onnx", dynamic_shapes=dims)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_pretrained_detr(precision, tmp_path):
    picture = pytest.importorskip("skimage.data").chelsea()
    detector = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    size = {"shortest_edge": 320, "longest_edge": 640}
    images = transformers.DetrImageProcessor()(picture, size=size, return_tensors="pt").pixel_values
    model, path = opgraft.deployable(detector), tmp_path / "m.onnx"
    opgraft.to_onnx(model, images, path, dynamic_shapes=({0: "batch"},), precision=precision)
    found = opgraft.load(path).run({"images": torch.cat([images] * 3).numpy()})
    assert [model.class_names[label] for label in found["labels"][:, 0]] == ["cat"] * 3
    assert (found["scores"][:, 0] > 0.9).all()
