"""The package keeps to torch's public names, except for those listed here with their reasons."""

import ast
import warnings
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from opgraft import nn
from opgraft._operators.batch_norm import ranks
from opgraft._torch import arguments, binding

SOURCE = Path(__file__).parents[1] / "export" / "opgraft"

IN_GRAPHS = "torch.export puts this operator in its graphs, so the rewrites have to know it"
OF_MMDET = "mmdetection has no public way to it, and an adapter reuses the library's own steps"
PRIVATE = {
    "torch.utils._pytree": (
        "torch.export flattens inputs and outputs with it, and libraries register their result "
        "classes there; it has no public alias"
    ),
    "torch.fx.experimental._config": (
        "the only switch that keeps a dimension of 1 dynamic, and the one that torch.onnx uses"
    ),
    "torch.nn.modules.batchnorm._BatchNorm": (
        "the only base that all batch norms share, by which other libraries find and freeze them"
    ),
    "torch.onnx._internal.exporter._flags.set_onnx_exporting_flag": (
        "the only way to make torch.onnx.is_in_onnx_export() true while torch.export captures"
    ),
    "torch.export._patches": "torch.onnx keeps a recurrent layer's length dynamic with these",
    "aten._assert_tensor_metadata": IN_GRAPHS,
    "aten._batch_norm_no_update": IN_GRAPHS,
    "aten._is_all_true": IN_GRAPHS,
    "aten._native_batch_norm_legit": IN_GRAPHS,
    "aten._native_batch_norm_legit_functional": IN_GRAPHS,
    "aten._native_batch_norm_legit_no_training": IN_GRAPHS,
    "aten._to_copy": IN_GRAPHS,
    "aten._unsafe_view": IN_GRAPHS,
    "aten._upsample_bicubic2d_aa": IN_GRAPHS,
    "aten._upsample_bilinear2d_aa": IN_GRAPHS,
    "torch._check": "the documented way to tell torch.export a fact about a size",
    "torch._shape_as_tensor": "mmdetection calls it, and torch.export cannot capture it",
    "head._modules": "named_children() skips a module that is shared",
    "head._bbox_decode": OF_MMDET,
    "preprocessor._channel_conversion": OF_MMDET,
    "preprocessor._enable_normalize": OF_MMDET,
    "view._bbox_forward": OF_MMDET,
    "view._mask_forward": OF_MMDET,
}
# Python's own, which are public despite the underscore, the module of mmcv's that we replace, and
# the symbol by which AddressSanitizer is known.
NOT_TORCHS = {"_asdict", "_exit", "_fields", "_replace", "_ext", "__asan_init"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    """The attributes that a file and its own classes have."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                yield node.attr
        elif isinstance(node, ast.Module | ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield statement.name
                elif isinstance(statement, ast.AnnAssign):
                    yield ast.unparse(statement.target)
                elif isinstance(statement, ast.Assign):
                    yield from map(ast.unparse, statement.targets)


def private_names(tree, ours):
    """Private imports from torch, and private attributes that are not among `ours`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] in ("torch", "torchvision") and any(map(is_private, parts)):
                    yield ".".join(parts)
            continue
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
        else:
            continue
        if is_private(name) and (owner.split(".")[0] in ("torch", "aten") or name not in ours):
            yield f"{owner}.{name}"


def test_every_private_name_has_a_reason():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    ours = defaultdict(NOT_TORCHS.copy)
    for path, tree in trees.items():
        ours[path.parent].update(defined_names(tree))
    used = {
        name: str(path.relative_to(SOURCE))
        for path, tree in trees.items()
        for name in private_names(tree, ours[path.parent])
    }
    assert {name: file for name, file in used.items() if name not in PRIVATE} == {}
    assert set(PRIVATE) - set(used) == set(), "these are no longer used"


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch._library.autograd import Info", "torch._library.autograd.Info"),
        ("torch._C.get(1)", "torch._C"),
        ("node.target._schema", "node.target._schema"),
        ("getattr(op, '_name', '')", "op._name"),
        ("self._buffers, self._ours", "self._buffers"),
    ],
)
def test_the_search_finds(source, found):
    assert list(private_names(ast.parse(source), {"_ours"})) == [found]


@pytest.fixture
def cudnn():
    """The old switch sets the convolutions' and the recurrent layers' settings together."""
    yield torch.backends.cudnn
    torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = False


def test_tf32_follows_the_old_switch(cudnn):
    for allowed in (True, False):
        cudnn.allow_tf32 = allowed
        assert binding.allows_tf32() is allowed


@pytest.mark.parametrize("level", ["convolutions", "cudnn", "everything"])
def test_tf32_follows_the_new_settings(cudnn, level):
    """With these set, reading `allow_tf32` raises."""
    setting = {"convolutions": cudnn.conv, "cudnn": cudnn, "everything": torch.backends}[level]
    for precision in ("tf32", "ieee"):
        setting.fp32_precision = precision
        assert binding.allows_tf32() is (precision == "tf32")


def test_pooling_statistics_uses_nothing_deprecated(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pooled = ranks.Ranks(None, None).pool(torch.ones(2), torch.full((2,), 3.0), 1, 4)
    finally:
        torch.distributed.destroy_process_group()
    assert (pooled.mean.tolist(), pooled.unbiased_var.tolist()) == ([1, 1], [4, 4])


def test_a_norm_under_two_names_is_converted_under_both():
    norm = torch.nn.BatchNorm1d(2)
    model = nn.convert_sync_batchnorm(torch.nn.Sequential(norm, norm, torch.nn.Sequential(norm)))
    assert isinstance(model[0], nn.SyncBatchNorm)
    assert model[0] is model[1] is model[2][0]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", (2, 1)])
def test_padding_modes_are_conv2ds(padding):
    module = nn.MaskedConv2d(
        2, 3, (2, 4), padding=padding, dilation=(3, 1), padding_mode="circular"
    )
    x = torch.randn(1, 2, 7, 9)
    dense = module(x)
    torch.testing.assert_close(module(x, torch.ones_like(dense[:, 0])), dense)


def test_atomics_are_refused_or_warned_of():
    on_gpu, on_cpu = SimpleNamespace(is_cuda=True), torch.ones(1)
    message = "CUDA backward of an_op does not have a deterministic implementation"
    try:
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match=f"{message}.*warn_only=True"):
            arguments.warn_of_atomics("an_op", on_gpu)
        arguments.warn_of_atomics("an_op", on_cpu)
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match=message):
            arguments.warn_of_atomics("an_op", on_gpu)
    finally:
        torch.use_deterministic_algorithms(False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        arguments.warn_of_atomics("an_op", on_gpu)
