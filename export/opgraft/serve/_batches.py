"""Runs several requests as one, joined along their first axis."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from .._errors import OpgraftError
from ._tensors import Request, Tensors

Run = Callable[[Request], Tensors]


def rows(feeds: Tensors) -> int:
    """0 unless all the inputs agree on a first axis."""
    sizes = {len(array) if array.ndim else 0 for array in feeds.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def signature(feeds: Tensors) -> Hashable:
    """Equal for requests whose other dimensions agree."""
    return tuple(feeds[name].shape[1:] for name in sorted(feeds))


def run_joined(run: Run, requests: Sequence[Request]) -> list[Tensors]:
    """An output may have several rows for each row of input, as with the frames of a clip."""
    if len(requests) == 1:
        return [run(requests[0])]
    feeds = {name: np.concatenate([r.feeds[name] for r in requests]) for name in requests[0].feeds}
    outputs = run(Request(feeds, list({name: 0 for r in requests for name in r.outputs})))
    total = rows(feeds)
    for name, array in outputs.items():
        if array.ndim == 0 or len(array) % total:
            raise OpgraftError(f"{name} has shape {list(array.shape)} for {total} rows")
    results, start = [], 0
    for request in requests:
        end = start + rows(request.feeds)
        parts = {}
        for name in request.outputs:
            step = len(outputs[name]) // total
            parts[name] = outputs[name][start * step : end * step]
        results.append(parts)
        start = end
    return results


def run_each(run: Run, requests: Sequence[Request]) -> list[Tensors | Exception]:
    """A batch that fails is halved until each failure is one request's own."""
    try:
        return list(run_joined(run, requests))
    except Exception as error:
        if len(requests) == 1:
            error.__cause__ = error.__context__ = None  # their frames hold the batch's arrays
            return [error.with_traceback(None)]
    half = len(requests) // 2
    return run_each(run, requests[:half]) + run_each(run, requests[half:])
