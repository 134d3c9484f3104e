"""The calls that torch's exporter lacks or gets wrong, with dynamic sizes and at a second shape."""

import re

import numpy as np
import pytest
import torch
from torch import fft, linalg
from torch.nn import functional

import opgraft
from opgraft.graph import _translations

from ..rewrites.common import Model


def images(n):
    return torch.randn(2, 3, 4 + n, 7 + 2 * n)


def ties(n):
    return torch.randint(4, (2, 3, 4 + n, 7 + 2 * n)).float()


def gaps(n):
    return (x := images(n)).where(x < 1.2, torch.nan)


def matrices(n):
    """Their first pivot is 0, so rows have to change places."""
    return torch.randn(2, n + 1, 3, 3) * 0.3 * (1 - torch.eye(3)) + torch.eye(3).roll(1, 0)


def places(x, count=3):
    return (x.abs() * 7).long() % count


def resized(mode, **options):
    return lambda x: functional.interpolate(x, mode=mode, antialias=True, **options)


def fold(x):
    return functional.fold(functional.unfold(x, (2, 3), 1, 1, 2), x.shape[2:], (2, 3), 1, 1, 2)


# By operator: a call, and a function from a size to its input.
CASES = {
    "adaptive_avg_pool1d": (
        lambda x: torch.ops.aten.adaptive_avg_pool1d.default(x[:, 0], [3]),
        images,
    ),
    "adaptive_avg_pool2d": (lambda x: functional.adaptive_avg_pool2d(x, (3, 6)), images),
    "adaptive_avg_pool3d": (lambda x: functional.adaptive_avg_pool3d(x, (2, None, 3)), images),
    "adaptive_max_pool1d": (lambda x: functional.adaptive_max_pool1d(x[:, 0], 3, True), ties),
    "adaptive_max_pool2d": (lambda x: functional.adaptive_max_pool2d(x, (None, 2), True), ties),
    "adaptive_max_pool3d": (lambda x: functional.adaptive_max_pool3d(x, 2, True), ties),
    "avg_pool2d": (lambda x: functional.avg_pool2d(x, 3, 2, 1, True, False, 2), images),
    "avg_pool3d": (lambda x: functional.avg_pool3d(x, (2, 2, 3), divisor_override=5), images),
    "_upsample_bilinear2d_aa": (resized("bilinear", scale_factor=(0.7, 1.3)), images),
    "_upsample_bicubic2d_aa": (resized("bicubic", size=(3, 20), align_corners=True), images),
    "roll": (lambda x: x.roll((x.shape[2] // 2, -1), (2, 3)), images),
    "pad": (lambda x: functional.pad(x[..., :4], (-4, 5, 1, -1), "replicate"), images),
    "fft_fftshift": (lambda x: fft.fftshift(fft.fft2(x), (2, 3)).abs(), images),
    "fft_ifftshift": (fft.ifftshift, images),
    "fft_fft": (lambda x: fft.fft(x, 9).imag, images),
    "fft_irfft": (lambda x: fft.irfft(fft.rfft(x), 8), images),
    "fft_fft2": (lambda x: fft.fft2(x, (3, 12), norm="ortho").real, images),
    "fft_irfft2": (lambda x: fft.irfft2(fft.rfft2(x) * 2, x.shape[2:]), images),
    "scatter_reduce": (
        lambda x: x.scatter_reduce(2, places(x), x, "mean", include_self=False),
        images,
    ),
    "scatter": (lambda x: x.scatter(3, places(x)[:1], 2.0, reduce="multiply"), images),
    "index_reduce": (lambda x: x.index_reduce(3, places(x[0, 0, 0]), -x, "amax"), images),
    "put": (lambda x: x.put(places(x[0], 20), x[1], accumulate=True), images),
    "diagonal_scatter": (lambda x: x.diagonal_scatter(-x.diagonal(-1, 2, 3), -1, 2, 3), images),
    "repeat_interleave": (
        lambda x: x.repeat_interleave(torch.tensor([2, 0, 3]), 1, output_size=5),
        images,
    ),
    "take_along_dim": (lambda x: x.take_along_dim(places(x[:, :1]), 3), images),
    "cummax": (lambda x: x.cummax(2), ties),
    "cummin": (lambda x: x.cummin(1), ties),
    "cumprod": (lambda x: x.cumprod(3), images),
    "sort": (lambda x: x.sort(stable=True, descending=True), ties),
    "argsort": (lambda x: x.argsort(stable=True, dim=2), ties),
    "searchsorted": (lambda x: torch.searchsorted(x.sort()[0], x, right=True), ties),
    "bucketize": (lambda x: torch.bucketize(x, x[0, 0, 0].sort()[0]), ties),
    "isin": (lambda x: torch.isin(x, x[0, 0, 0] * 2), ties),
    "kthvalue": (lambda x: x.kthvalue(2, 2), images),
    "median": (lambda x: (x.median(2)[0].nan_to_num(9), x.nan_to_num().median()), gaps),
    "nanmedian": (lambda x: x.nanmedian(3, keepdim=True), gaps),
    "mode": (lambda x: x.mode(3)[0], ties),
    "linalg_inv": (lambda x: (linalg.inv(x), x.inverse()), matrices),
    "linalg_inv_ex": (lambda x: linalg.inv_ex(x * torch.tensor([1, 1, 0]))[1], matrices),
    "linalg_solve": (
        lambda x: (linalg.solve(x, x[..., 0] + 1), linalg.solve(x, x.mT, left=False)),
        matrices,
    ),
    "linalg_solve_triangular": (lambda x: linalg.solve_triangular(x + 2, x, upper=True), matrices),
    "linalg_slogdet": (lambda x: tuple(linalg.slogdet(-2 * x)), matrices),
    "linalg_cholesky": (lambda x: linalg.cholesky(x @ x.mT), matrices),
    "linalg_matrix_power": (lambda x: linalg.matrix_power(x, -2), matrices),
    "cdist": (lambda x: (torch.cdist(x, -x, 1), torch.cdist(x.flatten(1, 2), x[:, 0] + 3)), images),
}
# These need a lowering for the builder, or care while they are captured.
OTHERS = {
    "fold": (fold, images),
    "det": (linalg.det, matrices),
    "max_unpool2d": (
        lambda x: functional.max_unpool2d(
            *functional.max_pool2d(x[..., :4, :6], 2, return_indices=True), 2
        ),
        images,
    ),
    "a line by area": (lambda x: functional.interpolate(x[0], None, 1.7, "area"), images),
    "chunk": (lambda x: torch.cat([x, -x], 2).chunk(2, 2), images),
    "a line": (lambda x: functional.adaptive_avg_pool1d(x[:, 0], 3), images),
    "half a line": (lambda x: functional.adaptive_avg_pool1d(x[0], x.shape[3] // 2), images),
    "the power of 0": (lambda x: linalg.matrix_power(x, 0), matrices),
    "antialias": (resized("bicubic", size=(3, 5)), images),
    "affine_grid": (lambda x: functional.affine_grid(x[:, 0, :2, :3], x.shape, False), images),
}


def exported(name, path):
    function, make = (CASES | OTHERS)[name]
    model, axes = Model(lambda _, x: function(x)), (1,) if make is matrices else (2, 3)
    dims = (({axis: f"size_{axis}" for axis in axes},),)
    opgraft.to_onnx(model, make(1), path, dynamic_shapes=dims, verify=False)
    runner = opgraft.load(path, device="cpu", kernels="none")
    for x in map(make, (1, 4, 0)):
        want = torch.utils._pytree.tree_leaves(function(x))
        for ours, theirs in zip(runner.run({"inputs_0": x.numpy()}).values(), want, strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), 1e-4, 1e-4, strict=True)
    return [tuple(make(n).shape) for n in (0, 1, 4)]


@pytest.mark.more
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (i % 3 > 0)) for i, n in enumerate(CASES | OTHERS)],
)
def test_it_is_right_and_builds(name, tmp_path):
    shapes = {"inputs_0": exported(name, path := tmp_path / "m.onnx")}
    pytest.importorskip("tensorrt_rtx")
    opgraft.build_engine(path, tmp_path / "e", backend="tensorrt_rtx", shapes=shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in CASES if not re.match("fft_i?r?fft2?$|take|adaptive_max", n)]
)
def test_torch_still_needs_it(name, tmp_path, monkeypatch):
    """Where this fails with the oldest torch too, delete the spelling. Some act in the capture."""
    for operator in [each for each in _translations.SPELLINGS if each._opname == name]:
        monkeypatch.delitem(_translations.SPELLINGS, operator)
    with pytest.raises((opgraft.OpgraftError, AssertionError)):
        exported(name, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, "a fixed size of at most 32"),
        (lambda x: linalg.svd(x)[1], r"_linalg_svd.*Next, write a fixed number of iterations"),
        (linalg.pinv, "linalg_pinv.*Next, for matrices of full rank"),
    ],
)
def test_what_has_no_translation_gets_a_next_step(function, message, tmp_path):
    with pytest.raises(opgraft.InputError, match=message):
        opgraft.to_onnx(Model(lambda _, x: function(x)), torch.eye(33), tmp_path / "m.onnx")


def test_a_size_that_the_capture_fixed_is_fixed_in_the_file(tmp_path):
    model = Model(lambda _, x: x + torch.ones(3))
    dims = ((dict.fromkeys((0, 1), torch.export.Dim.AUTO),),)
    report = opgraft.to_onnx(model, torch.randn(2, 3), tmp_path / "m.onnx", dynamic_shapes=dims)
    batch, fixed = opgraft.load(report.path).inputs[0].shape
    assert (type(batch), fixed) == (str, 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_batch_of_one_stays_dynamic(axis, tmp_path):
    """With one image, torch takes the reshape after the permute for a view of a fixed batch."""

    def forward(m, x):
        tokens = m.norm(m.conv(x.transpose(0, axis)).flatten(2).mT)
        maps = tokens.reshape(-1, 4, 4, 8).permute(0, 3, 1, 2).contiguous()
        return functional.interpolate(m.head(maps), scale_factor=2.0, mode="bilinear")

    layers = {"conv": torch.nn.Conv2d(3, 8, 2, 2), "head": torch.nn.Conv2d(8, 2, 1)}
    model = Model(forward, norm=torch.nn.LayerNorm(8), **layers)
    x, path = torch.randn(1, 3, 8, 8).transpose(0, axis), tmp_path / "m.onnx"
    report = opgraft.to_onnx(model, x, path, dynamic_shapes=(({axis: "batch"},),))
    assert {check.shapes["inputs_0"][axis] for check in report.checks} > {1}
