"""Where a kernel cannot raise, a position outside the image is skipped."""

import pytest
import torch

from opgraft.testing import _backends as backends
from opgraft.testing._case import Case, randn

from .cases import masked_columns

ROWS = torch.tensor([1, -1, 4, 2**40, 0, -(2**62), 3])
COLS = torch.tensor([2, 0, 0, 1, 5, 2**62, 4])
VALID = [0, 6]

RUNS = [
    pytest.param(lambda *call: backends.onnxruntime(*call, how="body"), id="body"),
    pytest.param(backends.direct, id="cuda", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("run", RUNS)
def test_im2col_gives_zeros(run):
    x, operator = randn(1, 3, 4, 5).float(), masked_columns.im2col
    case = Case(operator, "outside", lambda: [x, ROWS, COLS], operator.defaults)
    expected = torch.zeros(27, 7)
    expected[:, VALID] = operator.reference(x, ROWS[VALID], COLS[VALID], **case.attrs)
    assert torch.equal(run(case, case.make())[0].cpu(), expected)


@pytest.mark.parametrize("run", RUNS)
def test_col2im_skips(run):
    columns, grid = randn(3, 7).float(), torch.zeros(4, 5, dtype=torch.int32)
    case = Case(masked_columns.col2im, "outside", lambda: [columns, ROWS, COLS, grid], {})
    expected = case.operator.reference(columns[:, VALID], ROWS[VALID], COLS[VALID], grid)
    assert torch.equal(run(case, case.make())[0].cpu(), expected)
