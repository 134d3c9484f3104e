import pytest

pytest.importorskip("tritonclient", reason="tritonclient is not installed")
