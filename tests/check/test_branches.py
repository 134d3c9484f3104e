"""A model's Python may test a dynamic size, and a file holds only the example's side."""

import pytest
import torch

import opgraft

from ..rewrites.common import Model

DYNAMIC = (({0: "n"},),)


def export(function, rows, folder, dynamic=DYNAMIC):
    model = Model(lambda _, x: function(x))
    return opgraft.to_onnx(model, torch.randn(rows, 3), folder / "m.onnx", dynamic_shapes=dynamic)


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda x: x * 2 if x.shape[0] > 9 else x + 1, 2),
        (lambda x: x * 2 if x.shape[0] > 9 else x + 1, 40),
        (lambda x: x * 2 if x.shape[0] == 1 else x + 1, 5),
        (lambda x: x * 2 if x.shape[0] % 8 == 0 else x + 1, 11),
        (lambda x: x[:6] if x.shape[0] > 6 else x + 1, 3),
    ],
)
def test_a_file_that_is_wrong_on_the_other_side_is_refused(function, rows, tmp_path):
    with pytest.raises(opgraft.VerificationError, match=r"test_branches\.py:\d+ branches on a"):
        export(function, rows, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dim", [torch.export.Dim("n", max=9), torch.export.Dim.DYNAMIC(max=9)])
def test_a_declared_range_settles_the_branch(dim, tmp_path):
    report = export(lambda x: x * 2 if x.shape[0] > 9 else x + 1, 2, tmp_path, (({0: dim},),))
    assert len(report.checks) == 2


def test_sides_that_agree_pass(tmp_path):
    report = export(lambda x: x * 2 if x.shape[0] > 9 else x + x, 2, tmp_path)
    assert [next(iter(check.shapes.values()))[0] for check in report.checks] == [2, 3, 10, 16384]


def test_an_assertion_needs_no_check(tmp_path):
    def function(x):
        if x.shape[0] > 9:
            raise ValueError("too many rows")
        return x + 1

    report = export(function, 2, tmp_path)
    assert (len(report.checks), report.notes) == (2, [])


def test_a_side_that_is_too_far_away_to_check_is_refused(tmp_path):
    with pytest.raises(opgraft.VerificationError, match=r"too large an input .* verify=False"):
        export(lambda x: x * 2 if x.shape[0] > 10**6 else x + 1, 2, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_branch_behind_another_is_checked(tmp_path):
    def function(x):
        x = x + x if x.shape[0] > 4 else x * 2
        return x + 1 if x.shape[0] > 900 else x * 2

    with pytest.raises(opgraft.VerificationError, match="branches on a dynamic size"):
        export(function, 2, tmp_path)


def in_batches(x):
    return torch.cat([each * 2 for each in x.split(16)])


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (in_batches, 1),
        (in_batches, 20),
        (lambda x: torch.cat(x.unsafe_split(16)), 2),
        (lambda x: torch.cat(x.chunk(4)[::-1]), 5),
        (lambda x: torch.cat(x[: x.shape[0] // 4].tensor_split(2)[::-1]), 16),
        (torch.autocast("cpu", enabled=False)(in_batches), 2),
    ],
)
def test_a_split_into_other_pieces_at_another_size_is_refused(function, rows, tmp_path):
    with pytest.raises(opgraft.VerificationError, match=r"common\.py:\d+ splits a dynamic"):
        export(function, rows, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "dim"),
    [
        (in_batches, torch.export.Dim("n", min=1, max=16)),
        (in_batches, torch.export.Dim.DYNAMIC(max=16)),
        (lambda x: torch.cat([x, -x]).chunk(2)[1], "n"),
        (lambda x: torch.cat([x, -x]).split(x.shape[0])[1], "n"),
        (lambda x: x.split(16)[0], "n"),
        (lambda x: x.chunk(3, 1)[2], "n"),
    ],
)
def test_a_split_that_holds_at_every_size_passes(function, dim, tmp_path):
    runner = opgraft.load(export(function, 2, tmp_path, (({0: dim},),)).path)
    for x in (torch.randn(rows, 3) for rows in (1, 16)):
        assert runner.run({"inputs_0": x.numpy()})["output"].tolist() == function(x).tolist()
