"""Pictures in, and detections in their own pixels out."""

import json
import math
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image, ImageOps
from typer.testing import CliRunner

import opgraft
from opgraft._cli import app
from opgraft._onnx.model import EXAMPLE_SHAPES
from opgraft._onnx.pictures import CLASS_NAMES, PREPARATION
from opgraft.graph._report import ExportReport, Finding
from opgraft.runtime import Preparation, prepare_picture, read_picture, run_picture
from opgraft.runtime._drawing import color_of, draw_results
from opgraft.runtime._engine_metadata import metadata_in, network_name

NAMES = ["007", "[red]caf\xe9\x1b[2J\n"]
# The second box reaches into the padding of a picture that is twice as wide as high, and the
# third lies in it. The last slot is unused.
FOUND = {
    "boxes": np.float32([[4, 6, 12, 14], [16, 8, 30, 24], [2, 18, 9, 23], [1, 1, 5, 5], [0] * 4]),
    "scores": np.float32([0.9, 0.8, 0.7, 0.1, 0]),
    "labels": np.int64([0, 1, 0, 5, -1]),
    "count": np.int64(4),
}


def write_model(path, results=FOUND, shape=(1, 3, 24, 32), **metadata):
    """It gives these results for any picture, and the input that it got as `seen`."""
    tensors = {name: numpy_helper.from_array(array[None]) for name, array in results.items()}
    nodes = [helper.make_node("Constant", [], [name], value=t) for name, t in tensors.items()]
    nodes.append(helper.make_node("Neg", ["images"], ["negated"]))
    nodes.append(helper.make_node("Neg", ["negated"], ["seen"]))
    info = helper.make_tensor_value_info
    outputs = [info(name, tensor.data_type, tensor.dims) for name, tensor in tensors.items()]
    graph = helper.make_graph(
        nodes, "fixed", [info("images", 1, shape)], [*outputs, info("seen", 1, shape)]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    recorded = {
        PREPARATION: Preparation().to_json(),
        CLASS_NAMES: json.dumps(NAMES),
        EXAMPLE_SHAPES: "[[2, 3, 24, 32]]",
    }
    helper.set_model_props(model, {k: v for k, v in (recorded | metadata).items() if v})
    onnx.save(model, path)
    return path


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.onnx")


@pytest.fixture
def picture(tmp_path):
    Image.new("RGB", (320, 160), (10, 20, 30)).save(path := tmp_path / "my picture.PNG")
    return path


def test_the_command_prints_and_draws_without_torch(model, picture, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from opgraft._cli import main; main()"
    words = ["run", model, "--input", f"images={picture}", "--draw", tmp_path / "out.png"]
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.check_output([sys.executable, "-c", script, *words], text=True, env=plain)
    assert printed.splitlines() == [
        "007 0.900 at [40.0, 60.0, 120.0, 140.0]",
        "[red]caf\\xe9\\x1b[2J\\n 0.800 at [160.0, 80.0, 300.0, 160.0]",
    ]
    drawn = Image.open(tmp_path / "out.png")
    assert drawn.size == (320, 160)
    assert drawn.getpixel((40, 100)) == color_of(0)
    assert drawn.getpixel((200, 159)) == color_of(1)
    assert drawn.getpixel((80, 100)) == (10, 20, 30)


def test_json_has_the_names_as_they_are(model, picture):
    words = "run", model, "--input", f"images={picture}", "--score-threshold"
    report = json.loads(invoke(*words, 0, "--json"))
    assert (report["width"], report["height"]) == (320, 160)
    assert [row["name"] for row in report["detections"]] == [*NAMES, "5"]
    assert invoke(*words, 1) == "no detection scores 1 or more\n"


def test_inspect_shows_what_is_recorded(model):
    report = json.loads(invoke("inspect", model, "--json"))
    assert (report["class_names"], report["preparation"]["fit"]) == (NAMES, "pad")
    text = invoke("inspect", model)
    assert "Preparation: channels rgb, fit pad" in text
    assert "Classes: 007, [red]caf\xe9\\x1b" in text


def test_preparation():
    how = Preparation("bgr", "pad", (1, 2, 3), 0.5, (1, 0, -1), (1, 2, 4))
    prepared = prepare_picture(Image.new("RGB", (50, 100), (10, 20, 30)), how, (8, 12))
    assert prepared.filled == (8, 4)
    assert (prepared.array[:, :, :4].T == [14, 5, 1.5]).all()
    assert (prepared.array[:, :, 4:].T == [-0.5, 0.5, 0.625]).all()
    assert prepare_picture(Image.new("L", (1, 900)), how, (8, 12)).filled == (8, 1)


@pytest.mark.parametrize(
    ("mode", "color", "suffix", "options", "expected"),
    [
        ("1", 1, "png", {}, (255, 255, 255)),
        ("L", 90, "jpg", {}, (90, 90, 90)),
        ("I;16", 90 * 257, "png", {}, (90, 90, 90)),
        ("I;16", 900, "png", {"transparency": 900}, (255, 255, 255)),
        ("P", (200, 30, 60), "png", {}, (200, 30, 60)),
        ("P", (200, 30, 60), "png", {"transparency": 0}, (255, 255, 255)),
        ("LA", (0, 51), "png", {}, (204, 204, 204)),
        ("RGBA", (255, 0, 0, 51), "png", {}, (255, 204, 204)),
        ("RGB", (1, 2, 3), "png", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("CMYK", (55, 225, 195, 0), "jpg", {}, (200, 30, 60)),
    ],
)
def test_kinds_of_picture(tmp_path, mode, color, suffix, options, expected):
    Image.new(mode, (8, 8), color).save(path := tmp_path / f"a.{suffix}", **options)
    assert read_picture(path).getpixel((3, 3)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_picture_is_turned_as_its_exif_says(tmp_path, suffix):
    stored, exif = Image.new("L", (32, 16)), Image.Exif()
    stored.paste(255, (0, 0, 8, 8))
    exif[0x0112] = 6  # a quarter turn clockwise
    stored.save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = read_picture(path)
    assert upright.size == (16, 32)
    assert upright.getpixel((12, 4))[0] > 250
    assert ImageOps.exif_transpose(upright).size == (16, 32)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("share", [0, 0.002, 0.6])
def test_a_truncated_picture(model, tmp_path, suffix, share):
    Image.effect_noise((99, 99), 50).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(opgraft.InputError, match="is truncated"):
        invoke("run", model, "--input", f"images={path}")


def test_a_huge_picture(picture):
    content = bytearray(picture.read_bytes())
    content[16:24] = struct.pack(">II", 60000, 60000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    picture.write_bytes(content)
    with pytest.raises(opgraft.InputError, match="too large"):
        read_picture(picture)


@pytest.mark.parametrize(
    ("shape", "upright", "size", "expected"),
    [
        ((3, 3, 24, 32), True, None, (3, 3, 24, 32)),
        (("b", 3, "h", "w"), False, None, (1, 3, 24, 32)),
        (("b", 3, "h", "w"), True, None, (1, 3, 32, 24)),
        ((1, 3, 24, "w"), True, None, (1, 3, 24, 32)),
        (("b", 3, "h", "w"), True, (40, 50), (1, 3, 40, 50)),
    ],
)
def test_the_size_that_a_model_runs_at(tmp_path, shape, upright, size, expected):
    runner = opgraft.load(write_model(tmp_path / "m.onnx", shape=shape))
    picture = Image.new("RGB", (10, 20) if upright else (20, 10))
    assert run_picture(runner, picture, size=size).outputs["seen"].shape == expected


def test_masks_and_keypoints_of_a_stretched_picture(tmp_path):
    masks = np.zeros((5, 4, 4), np.float32)
    masks[:, :, :2] = 1
    results = FOUND | {"masks": masks, "keypoints": np.float32([[[10, 12, 1], [10, 8, 0]]] * 5)}
    stretch = {PREPARATION: Preparation(fit="stretch").to_json()}
    runner = opgraft.load(write_model(tmp_path / "m.onnx", results, **stretch))
    found = run_picture(runner, Image.new("RGB", (320, 120)), score_threshold=0.85)
    assert found.boxes.tolist() == [[40, 30, 120, 70]]
    assert found.keypoints.tolist() == [[[100, 60, 1], [100, 40, 0]]]
    assert Image.fromarray(found.mask(0)).getbbox() == (40, 30, 80, 70)
    drawn = draw_results(found)
    assert drawn.getpixel((60, 50)) == pytest.approx(np.divide(color_of(0), 2), abs=1)
    assert [drawn.getpixel((100, y)) for y in (60, 40)] == [color_of(0), (0, 0, 0)]


def test_a_box_is_drawn_on_the_nearest_pixels(tmp_path):
    results = FOUND | {"boxes": np.float32([[4.07, 2, 11.97, 14]] * 5), "count": np.int64(1)}
    runner = opgraft.load(write_model(tmp_path / "m.onnx", results))
    drawn = np.asarray(draw_results(run_picture(runner, Image.new("RGB", (320, 160)))))
    assert np.flatnonzero(drawn[80].any(axis=1)).tolist() == [41, 120]


def test_rotated_boxes(tmp_path, picture):
    angle = math.atan2(3, 4)
    results = FOUND | {"boxes": np.float32([[16, 8, 10, 5, angle]] * 5), "count": np.int64(1)}
    model = write_model(tmp_path / "m.onnx", results)
    words = "run", model, "--input", f"images={picture}", "--draw", tmp_path / "out.png", "--json"
    (row,) = json.loads(invoke(*words))["detections"]
    assert row["box"] == pytest.approx([160, 80, 100, 50, angle])
    assert np.allclose(row["corners"], [[135, 30], [215, 90], [185, 130], [105, 70]])
    assert color_of(0) in map(tuple, np.array(Image.open(tmp_path / "out.png"))[100, 143:148])


def test_a_label_map(tmp_path, picture):
    labels = np.full((24, 32), 7)
    labels[:16], labels[:16, :8] = 0, 1
    model = write_model(tmp_path / "m.onnx", {"label_map": labels})
    words = "run", model, "--input", f"images={picture}", "--draw", tmp_path / "out.jpg"
    assert invoke(*words).startswith("007: 38400 pixels (75.0%)\n")
    tinted = np.add(color_of(1), (10, 20, 30)) / 2
    assert Image.open(tmp_path / "out.jpg").getpixel((40, 80)) == pytest.approx(tinted, abs=4)


@pytest.mark.parametrize(
    ("metadata", "flags", "message"),
    [
        ({PREPARATION: ""}, [], "does not record how a picture is prepared"),
        ({PREPARATION: '{"fit": "crop"}'}, [], "expected fit to be one of"),
        ({PREPARATION: '{"gamma": 2}'}, [], "gamma"),
        ({PREPARATION: '{"std": [1, 0, 1]}'}, [], "not to be 0"),
        ({CLASS_NAMES: '"cat"'}, [], "not a JSON list"),
        ({}, ["--size", "48x64"], "expected images of shape"),
        ({}, ["--score-threshold", "30"], "from 0 to 1"),
        ({}, ["--draw", "out.gif"], r"\.png or \.jpg"),
        ({}, ["--draw", "my picture.PNG"], "would overwrite"),
        ({}, ["--draw", "m.onnx"], "would overwrite"),
        ({}, ["--draw", "a.png", "-o", "a.png"], "would overwrite"),
        ({}, ["--input", "other=my picture.PNG"], "the only --input"),
    ],
)
def test_refusals(tmp_path, picture, monkeypatch, metadata, flags, message):
    monkeypatch.chdir(tmp_path)
    model, before = write_model(tmp_path / "m.onnx", **metadata), picture.read_bytes()
    with pytest.raises(opgraft.InputError, match=message):
        invoke("run", model, "--input", f"images={picture}", *flags)
    assert picture.read_bytes() == before


def test_a_real_engine_holds_the_metadata(model, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    opgraft.build_engine(model, tmp_path / "m.engine", backend="tensorrt_rtx", verify=False)
    name, notes = network_name(opgraft.load(model).metadata)
    assert not notes
    assert json.loads(metadata_in(name)[CLASS_NAMES]) == NAMES
    assert name.encode() in (tmp_path / "m.engine").read_bytes()


def test_names_that_are_too_long_for_an_engine_are_left_out():
    names = json.dumps(list(map(str, np.random.default_rng(0).random(1000))))
    name, (note,) = network_name({PREPARATION: "{}", CLASS_NAMES: names})
    assert metadata_in(name) == {PREPARATION: "{}"}
    assert "class_names is too long" in note


def test_the_report_has_one_line_for_like_rewrites(tmp_path):
    rewrites = [Finding("norm", f"bn{i}", "folded") for i in range(50)]
    rewrites.insert(9, Finding("norm", "head", "fused"))
    report = ExportReport(tmp_path, None, 18, [], [], {}, [], [], rewrites, [])
    assert str(report).splitlines()[1:] == [
        "  rewrote norm in 50 places, such as bn0: folded",
        "  rewrote norm in head: fused",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("tallest", "expected"), [(24, (2, 3, 24, 32)), (32, (2, 3, 32, 24))])
def test_an_engine_takes_a_picture(tensorrt_stand_in, tmp_path, tallest, expected):
    model = write_model(tmp_path / "m.onnx", shape=("b", 3, "h", "w"))
    shapes = {"images": [(2, 3, 8, 8), (4, 3, 24, 32), (4, 3, tallest, 32)]}
    engine = tmp_path / "m.engine"
    opgraft.build_engine(model, engine, shapes=shapes, backend="tensorrt", verify=False)
    found = run_picture(opgraft.load(engine), Image.new("RGB", (10, 20)))
    assert found.outputs["seen"].shape == expected
    assert found.name(found.labels[0]) == "007"
