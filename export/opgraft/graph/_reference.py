"""The PyTorch model as the check's reference: its results, and what happens on the way to them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .._errors import OpgraftError, summary
from .._onnx.tensors import TensorInfo
from ..runtime._checking.decisions import jumping_inputs
from ..runtime._checking.examining import Case
from ..runtime._checking.fingerprints import Fingerprint, fingerprint
from ..runtime._checking.sessions import Arrays, Choice
from ._capture import Captured, in_onnx_export

# Any call that makes integers or booleans of reals is a decision, and so are these.
_STEPS = {"floor", "ceil", "round", "trunc", "fix", "sign", "sgn"}
_ORDERINGS = {"topk", "sort", "argsort"}


def as_array(value: Any) -> NDArray[Any]:
    """A copy, as the model may write to the tensor later."""
    tensor = torch.as_tensor(value).detach()
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    array: NDArray[Any] = tensor.to("cpu", dtype, copy=True).numpy()
    return array


@contextmanager
def as_reference(model: Any) -> Iterator[None]:
    """No gradients, no TF32, and any buffer that forward writes to is put back."""
    switches = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined, unused-ignore]
    switches = switches if torch.cuda.is_initialized() else []
    precisions = [switch.fp32_precision for switch in switches]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.no_grad():
            yield
    finally:
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision
        for buffer, saved in buffers:
            if not torch.equal(buffer, saved):
                buffer.data.copy_(saved)


def _plain_tensors(values: Any) -> list[torch.Tensor]:
    return [
        leaf
        for leaf in pytree.tree_leaves(values)
        if torch.is_tensor(leaf) and leaf.layout == torch.strided and not leaf.is_complex()
    ]


class _Decisions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Choice] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").split(".")[0]
        given = _plain_tensors((args, kwargs))
        reals = [tensor for tensor in given if tensor.is_floating_point()]
        if name in jumping_inputs():  # the boxes are the only matrix that these take
            boxes = [as_array(tensor) for tensor in reals if tensor.dim() == 2]
            self.choices.append(Choice(boxes, np.empty(0), rounds=True))
        if rounds := name.strip("_") in _STEPS:
            reals = [tensor.clone() for tensor in reals]  # it may work in place
        result = func(*args, **kwargs)
        made = [t for t in _plain_tensors(result) if rounds or not t.is_floating_point()]
        if made and (inputs := reals or (given if name in _ORDERINGS else [])):
            thresholds = [np.array(each) for each in args if isinstance(each, float)]
            arrays = [*map(as_array, inputs), *thresholds]
            self.choices.append(Choice(arrays, as_array(made[-1]), rounds=bool(reals)))
        return result


class _Tensors(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.fingerprints: list[Fingerprint] = []
        self._modules = [""]

    def enter(self, name: str, *_: Any) -> None:
        self._modules.append(name)

    def leave(self, module: Any, args: Any, results: Any) -> None:
        for tensor in _plain_tensors(results):
            tensor.detach()  # a call that is recorded, as a result may be filled through views
        self._modules.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in _plain_tensors(args[0] if func is torch.Tensor.__setitem__ else result):
            self.fingerprints.append(fingerprint("", self._modules[-1], as_array(tensor)))
        return result


class Reference:
    """The model, called with the inputs of the file that was exported from it."""

    def __init__(self, captured: Captured, exporting: bool = False) -> None:
        """With `exporting`, the model is told that it is being exported to ONNX."""
        self._captured = captured
        self._call = in_onnx_export(captured.call) if exporting else captured.call
        self._examples: dict[int, tuple[Case, list[Any]]] = {}

    def results(self, leaves: list[Any]) -> list[NDArray[Any]]:
        with as_reference(self._captured.reference):
            outputs = pytree.tree_leaves(self._call(self._captured.reference, leaves))
            return [as_array(output) for output in outputs if output is not None]

    def case(
        self,
        leaves: list[Any],
        results: list[NDArray[Any]],
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
    ) -> Case:
        arrays = map(as_array, self._captured.fed(leaves))
        feeds = {
            info.name: array.reshape(1) if info.shape == (1,) else array  # a size is a scalar
            for info, array in zip(inputs, arrays, strict=True)
        }
        case = Case(feeds, dict(zip((info.name for info in outputs), results, strict=True)))
        self._examples[id(feeds)] = case, leaves
        return case

    def _watch(self, mode: TorchFunctionMode, feeds: Arrays) -> None:
        model, leaves = self._captured.reference, self._examples[id(feeds)][1]
        try:
            with as_reference(model), mode:
                self._call(model, leaves)
        except Exception as error:  # the user's forward may raise anything
            raise OpgraftError(f"the model cannot be watched: {summary(error)}") from error

    def choices(self, feeds: Arrays) -> list[Choice]:
        self._watch(mode := _Decisions(), feeds)
        return mode.choices

    def fingerprints(self, feeds: Arrays) -> list[Fingerprint]:
        mode, model = _Tensors(), self._captured.reference
        assert isinstance(model, torch.nn.Module)
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                    enter = functools.partial(mode.enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(mode.leave))
            self._watch(mode, feeds)
        outputs = self._examples[id(feeds)][0].want
        return mode.fingerprints + [fingerprint(name, "", each) for name, each in outputs.items()]
