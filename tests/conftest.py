import os

import pytest
import torch
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _repeatable():
    """Seeded, and with true fp32 products unless a test asks for TF32."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
