"""The demo runs, and the generated page is current."""

import re
import subprocess
import sys

import pytest

from .support.native import ROOT


def test_the_node_reference_is_current():
    generated = subprocess.check_output(
        [sys.executable, ROOT / "docs" / "generate_nodes.py"], text=True
    )
    assert (ROOT / "docs" / "nodes.md").read_text() == generated, "run `make docs`"


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "video_demo.py", tmp_path], text=True
    )
    assert "untrained" in output
    assert re.search(r"chelsea: .*cat", output)
    active = [int(share) for share in re.findall(r"(\d+)% active", output)]
    assert len(active) == 2
    assert all(5 <= share <= 50 for share in active)
    errors = [float(error) for error in re.findall(r"(?:logits|scores) (\d\.\de-\d+)", output)]
    assert len(errors) >= 4
    assert max(errors) < 1e-4
    assert (tmp_path / "video.engine").stat().st_size > 1e7
