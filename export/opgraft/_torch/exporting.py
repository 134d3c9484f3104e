"""The settings under which torch's exporters run."""

import io
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

from torch.export import _patches as rnn_patches
from torch.fx.experimental import _config as symbolic_config

from .._errors import debugging


@contextmanager
def quiet_torch() -> Iterator[None]:
    """torch logs, and prints whole graphs, beside an error that the caller already gets."""
    if debugging():
        yield
        return
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def sizes_of_one_stay_dynamic() -> Any:
    """By default torch fixes any dimension that is 1 in the example, as a batch often is."""
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextmanager
def recurrent_layers_as_loops(wanted: bool) -> Iterator[None]:
    """Otherwise an LSTM or a GRU fixes its sequence's length, in each pass over the program."""
    with ExitStack() as stack:
        if wanted:
            stack.enter_context(rnn_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(rnn_patches.register_gru_while_loop_decomposition())
        yield
