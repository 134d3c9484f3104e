"""For tests that use the stand-in for TensorRT."""

import opgraft


def build(source, path, **options):
    return opgraft.build_engine(source, path, **{"backend": "tensorrt", "verify": False} | options)


def count(calls, name):
    return sum(call[0] == name for call in calls)
