"""Wrong files that look right in their outputs, and inputs that would show nothing."""

import numpy as np
import pytest
import torch
from onnxscript import opset18 as op
from PIL import Image

import opgraft
from opgraft import ops
from opgraft._check.comparing import error_in
from opgraft._onnx.pictures import PREPARATION, Preparation
from opgraft._pictures.photos import ANOTHER

from ..rewrites.common import Model
from .support import change_weight, edited, nodes, verify

SHAPE = 1, 3, 64, 64


class RawHead(torch.nn.Module):
    """As YOLO's: pixels, scores and perhaps mask coefficients, in one output."""

    def __init__(self, coefficients=0):
        super().__init__()
        self.stem, self.boxes = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Conv2d(8, 4 + coefficients, 1)
        self.classes = torch.nn.Conv2d(8, 6, 1)
        self.classes.weight.data *= 4
        self.classes.bias.data -= 5

    def forward(self, x):
        features = self.stem(x).relu()
        raw, scores = self.boxes(features).flatten(2), self.classes(features).flatten(2).sigmoid()
        return torch.cat([300 + 100 * raw[:, :4], scores, raw[:, 4:]], 1)


@pytest.mark.parametrize("coefficients", [0, 32])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_scores_do_not_hide_behind_pixels(coefficients, precision, tmp_path):
    model, x = RawHead(coefficients), torch.randn(SHAPE)
    good = opgraft.to_onnx(model, x, tmp_path / "good.onnx").path
    path = opgraft.to_onnx(model, x, tmp_path / "m.onnx", precision=precision).path
    assert verify(path, good).mismatch is None
    for classes in (np.ones(6), np.arange(6) == 2):
        bad = edited(path, change_weight("classes.bias", lambda b, c=classes: b - 20 * c))
        assert verify(bad, good).mismatch.module == "classes"


def test_quantize_reports_the_error_of_the_scores(tmp_path):
    model, random = RawHead(), np.random.default_rng(0)
    model.classes.bias.data += 3
    path = opgraft.to_onnx(model, torch.randn(SHAPE), tmp_path / "m.onnx").path
    feeds = [{"x": random.standard_normal(SHAPE, "f")} for _ in range(5)]
    report = opgraft.quantize(path, tmp_path / "int8.onnx", feeds)
    got, want = (opgraft.load(each).run(feeds[1])["output"][:, 4:] for each in (report.path, path))
    assert report.error >= 0.9 * np.linalg.norm(got - want) / np.linalg.norm(want) > 0.01


@pytest.mark.parametrize(
    ("shape", "part"),
    [((50, 6), np.s_[:, 4]), ((6, 50), 0), ((3, 6, 9), np.s_[:, 2:]), ((300,), np.s_[250:])],
)
def test_small_values_of_any_kind_are_held_to_their_own_size(shape, part):
    want = np.random.default_rng(0).uniform(1, 2, shape)
    small = np.zeros(shape, bool)
    small[part] = True
    want = np.where(small, want / 100, want * 1000)
    assert error_in(want * 1.001, want)[0] == pytest.approx(1e-3)
    assert error_in(np.where(small, -want, want), want)[0] > 1


def test_one_small_value_among_zeros_is_no_kind_of_its_own():
    """As the sides of clipped boxes are, where one box lies almost outside the picture."""
    want = np.concatenate([np.zeros(78), [0.0257], np.geomspace(0.4, 150, 179)])[None]
    got = np.where(want == 0.0257, 0.0006, want)
    assert error_in(got, want)[0] < 1e-4
    rows = np.pad(np.tile([0.01, 100], (3, 1)), [(0, 97), (0, 0)])  # a few scores still are one
    assert error_in(rows * [2, 1], rows)[0] == pytest.approx(1)


@pytest.mark.parametrize("fill", [-1e4, -3e38, -np.inf])
def test_a_masks_fill_hides_nothing(fill):
    values, masked = np.random.default_rng(0).normal(size=(2, 20, 20))
    got, want = (np.where(masked > 0, fill, each) for each in (values * 1.5, values))
    assert error_in(got, want)[0] == pytest.approx(0.5)


class Finder(torch.nn.Module):
    """It takes pictures from 0 to 255, and finds nothing in a dark one."""

    def __init__(self, threshold=0.5, masks=False):
        super().__init__()
        self.stem, self.head = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Conv2d(8, 5, 1)
        self.masks = torch.nn.Linear(4, 3) if masks else None
        self.threshold = threshold
        self.head.weight.data[4], self.head.bias.data[4] = 3, -3

    def forward(self, images):
        rows = self.head(self.stem(images / 255).relu()).flatten(2).transpose(1, 2).sigmoid()
        boxes = torch.cat([30 * rows[..., :2], 30 + 30 * rows[..., 2:4]], 2)
        found = ops.multiclass_nms(boxes, rows[..., 4:], 0.9, 9, score_threshold=self.threshold)
        results = {"boxes": found[0] * 2, "scores": found[1], "count": found[4]}
        if self.masks:
            results["masks"] = self.masks(found[0]) * found[1][..., None]
        return results


def finder(folder, recorded=False, **options):
    model = Finder(**options)
    path = opgraft.to_onnx(model, torch.zeros(SHAPE), folder / "m.onnx", verify=False).path
    if recorded:
        how = Preparation(fit="stretch").to_json()
        edited(path, lambda m: m.metadata_props.add(key=PREPARATION, value=how), path.name)
    return path


def test_a_fault_is_seen_in_what_enters_nms_when_nothing_is_found(tmp_path):
    model, path, x = Finder(threshold=2), tmp_path / "m.onnx", 255 * torch.rand(SHAPE)
    assert "blank" in opgraft.to_onnx(model, x, path).notes[0]
    table = {torch.ops.aten.relu.default: lambda x: op.Mul(x, op.CastLike(0.0, x))}
    with pytest.raises(opgraft.VerificationError, match="which a decision reads, is off by"):
        opgraft.to_onnx(model, x, tmp_path / "wrong.onnx", custom_translation_table=table)


def test_layers_that_no_input_reaches_are_refused(tmp_path):
    with pytest.raises(opgraft.VerificationError, match=r"nothing of output masks.*real example"):
        opgraft.to_onnx(Finder(2, masks=True), torch.rand(SHAPE), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_steps_after_nms_have_to_be_the_same_when_nothing_is_found(tmp_path):
    path = finder(tmp_path, threshold=2)

    def loosen(model):
        (node,) = nodes(model, "OpgraftMulticlassNms")
        next(attr for attr in node.attribute if attr.name == "iou_threshold").f = 0.1

    assert opgraft.convert_onnx(path, tmp_path / "half.onnx", precision="fp16").checks
    for edit in (loosen, lambda model: setattr(nodes(model, "Mul")[-1], "op_type", "Div")):
        report = verify(edited(path, edit), path)
        assert "could not be held to" in str(report)
        assert report.mismatch.message.endswith("give real inputs with inputs= (--input)")


def test_inputs_follow_the_recorded_preparation(tmp_path):
    path = finder(tmp_path, recorded=True)
    report = verify(path)
    assert (len(report.runs), report.mismatch, report.notes) == (3, None, [])
    assert verify(edited(path, change_weight("head.weight", lambda w: 0 * w)), path).mismatch


def test_an_empty_picture_passes_no_wrong_file(tmp_path):
    path = finder(tmp_path, recorded=True)
    wrong = edited(path, change_weight("stem.weight", lambda w: -w))
    Image.new("RGB", (90, 70)).save(black := tmp_path / "black.png")
    for given in (black, np.zeros(SHAPE, "f"), ANOTHER):
        assert verify(path, path, {"images": given}).mismatch is None
        assert verify(wrong, path, {"images": given}).mismatch.module == "stem"
    with pytest.raises(opgraft.InputError, match="records no way to prepare"):
        verify(finder(tmp_path), None, {"images": black})


def test_an_example_of_zeros_does_not_hide_the_first_layer(tmp_path):
    table = {torch.ops.aten.tanh.default: lambda x: op.Neg(x)}
    model = Model(lambda m, x: m.last(x.tanh()), last=torch.nn.Linear(4, 4))
    with pytest.raises(opgraft.VerificationError, match="is off by"):
        opgraft.to_onnx(model, torch.zeros(2, 4), tmp_path / "m", custom_translation_table=table)


def test_saved_results_with_nothing_in_them_prove_nothing(tmp_path):
    path, images = finder(tmp_path, threshold=2), {"images": np.zeros(SHAPE, "f")}
    np.savez(saved := tmp_path / "saved.npz", **images, **opgraft.load(path).run(images))
    assert "show nothing of output" in verify(path, saved).mismatch.message


def test_an_engine_that_would_find_nothing_is_not_built(tensorrt_stand_in, tmp_path):
    path, engine = finder(tmp_path), tmp_path / "m.engine"
    with pytest.raises(opgraft.VerificationError, match=r"show nothing .*--input.*--no-verify"):
        opgraft.build_engine(path, engine, backend="tensorrt")
    assert not engine.exists()
    bright = {"images": np.random.default_rng(0).uniform(0, 255, SHAPE).astype("f")}
    assert opgraft.build_engine(path, engine, backend="tensorrt", inputs=bright).error < 1e-4
    assert (
        opgraft.build_engine(finder(tmp_path, recorded=True), engine, backend="tensorrt").error
        < 1e-4
    )
