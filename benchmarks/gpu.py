"""PyTorch on a GPU in fp16 and fp32, by graph replay with a cold cache."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from opgraft import ops

from . import plain
from .timing import Row, Target, on_gpu, require_close

TOLERANCES = {torch.float16: 4e-3, torch.float32: 2e-3}  # both sides round, and fp32 may be TF32
CLIPS = [(8, 8, 64, 3136), (32, 8, 256, 196), (32, 8, 512, 49), (32, 16, 64, 3136)]
MAPS = [(64, 256, 56, 56), (64, 1024, 14, 14), (256, 2048, 7, 7), (2, 64, 400, 672)]
LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}
CONVOLUTIONS = [(256, 3, 200, 336), (80, 3, 100, 168), (80, 1, 100, 168)]

randn = partial(torch.randn, device="cuda")


def against_copy(
    name: str, x: Tensor, ours: Callable[[], Tensor], peer: Callable[[], Tensor], at_most: float
) -> Row:
    require_close(ours(), peer(), TOLERANCES[x.dtype])
    torch.compiler.reset()
    copy = partial(torch.empty_like(x).copy_, x)
    times = on_gpu({"ours": ours, "a copy": copy, "torch.compile": torch.compile(lambda: peer())})
    allowance = 2e-6 if times["a copy"] < 10e-6 else 0
    targets = [Target("a copy", at_most, allowance=allowance), Target("torch.compile", at_least=1)]
    return Row(f"{name} {list(x.shape)} {x.dtype}", times, targets)


def tin_shift() -> Iterator[Row]:
    for shape, dtype in itertools.product(CLIPS, TOLERANCES):
        args = (randn(shape, dtype=dtype), torch.randint(-2, 3, (shape[0], 4), device="cuda"))
        ours, peer = partial(ops.tin_shift, *args), partial(plain.tin_shift, *args)
        yield against_copy("TIN shift", args[0], ours, peer, 1.1)


def interlace() -> Iterator[Row]:
    for shape, dtype in itertools.product(CLIPS, TOLERANCES):
        args = (randn(shape, dtype=dtype), randn(shape[0], 4), randn(*shape[:2], 4))
        ours, peer = (
            partial(ops.temporal_interlace, *args),
            partial(plain.temporal_interlace, *args),
        )
        yield against_copy("Interlace", args[0], ours, peer, 1.2)


def norm() -> Iterator[Row]:
    for shape, dtype, layout, add in itertools.product(MAPS, TOLERANCES, LAYOUTS, (False, True)):
        x = randn(shape, dtype=dtype).contiguous(memory_format=LAYOUTS[layout])
        residual = torch.randn_like(x) if add else None
        state = [randn(shape[1]), randn(shape[1]).exp(), randn(shape[1]), randn(shape[1])]
        ours = partial(ops.batch_norm, x, *state, residual=residual, activation="relu")
        peer = partial(plain.norm_add_relu, x, residual, *state)
        name = f"Norm{' + residual' * add} + ReLU, {layout}"
        yield against_copy(name, x, ours, peer, 1.65 if add else 1.1)


def _torchs_sync_forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.batch_norm_elemt(x, weight, bias, *torch.batch_norm_stats(x, 1e-5), 1e-5)


def _torchs_sync_backward(grad: Tensor, x: Tensor, count: Tensor, *saved: Tensor) -> Tensor:
    sums = torch.batch_norm_backward_reduce(grad, x, *saved, True, True, True)[:2]
    return torch.batch_norm_backward_elemt(grad, x, *saved, *sums, count)


def norm_training() -> Iterator[Row]:
    for shape, dtype, layout in itertools.product(MAPS, TOLERANCES, LAYOUTS):
        x = randn(shape, dtype=dtype).contiguous(memory_format=LAYOUTS[layout])
        grad, weight, bias = torch.randn_like(x), randn(shape[1]), randn(shape[1])
        count = torch.tensor([x.numel() // shape[1]], dtype=torch.int32, device="cuda")
        cudnn = partial(torch.cudnn_batch_norm, x, weight, bias, None, None, True, 0.1, 1e-5)
        _, mean, invstd, reserve = cudnn()
        forward = {
            "ours": partial(ops.batch_norm_forward, x, weight, bias),
            "cuDNN": cudnn,
            "torch's SyncBatchNorm": partial(_torchs_sync_forward, x, weight, bias),
        }
        saved = (weight, None, None, mean, invstd, 1e-5, reserve)
        backward = {
            "ours": partial(ops.batch_norm_backward, grad, x, weight, mean, invstd),
            "cuDNN": partial(torch.ops.aten.cudnn_batch_norm_backward, x, grad, *saved),
            "torch's SyncBatchNorm": partial(
                _torchs_sync_backward, grad, x, count, mean, invstd, weight
            ),
        }
        for name, rivals, at_most in (("forward", forward, 1.7), ("backward", backward, 2.8)):
            require_close(rivals["ours"]()[0], rivals["cuDNN"]()[0], TOLERANCES[dtype])
            targets = [
                Target("a copy", at_most),
                *(Target(peer, at_least=1) for peer in list(rivals)[1:]),
            ]
            times = on_gpu(rivals | {"a copy": partial(torch.empty_like(x).copy_, x)})
            yield Row(f"Norm training {name}, {layout} {list(shape)} {dtype}", times, targets)


def _by_columns(x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """mmcv's method, on our column kernels."""
    rows, cols = mask[0].nonzero(as_tuple=True)
    columns = ops.masked_im2col(x, rows, cols, weight.shape[2:], padding=weight.shape[2] // 2)
    products = torch.addmm(bias[:, None], weight.flatten(1), columns)
    return ops.masked_col2im(products, rows, cols, x.shape[2:])


def masked_conv() -> Iterator[Row]:
    torch.backends.cudnn.benchmark = True
    masks = [(0, False), *itertools.product((0.01, 0.1, 0.3), (False, True)), (1, False)]
    for layer, dtype, (active, blobs) in itertools.product(CONVOLUTIONS, TOLERANCES, masks):
        outputs, size, height, width = layer
        x, mask = (
            randn(1, 256, height, width, dtype=dtype),
            plain.make_mask(height, width, active, blobs).cuda(),
        )
        weight, bias = (
            randn(outputs, 256, size, size, dtype=dtype) / 16,
            randn(outputs, dtype=dtype),
        )
        last_x, last_weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
        ours = partial(ops.masked_conv2d, x, mask, weight, bias, padding=size // 2)
        rivals = {
            "ours": ours,
            "ours channels-last": partial(
                ops.masked_conv2d, last_x, mask, weight, bias, padding=size // 2
            ),
            "NCHW": partial(plain.masked_conv2d, x, mask, weight, bias),
            "channels-last": partial(plain.masked_conv2d, last_x, mask, last_weight, bias),
        }
        for key in ("ours", "ours channels-last"):
            require_close(rivals[key](), rivals["NCHW"](), TOLERANCES[dtype])
        times = on_gpu(rivals)
        times["dense cuDNN"] = min(times.pop("NCHW"), times.pop("channels-last"))
        target = Target("dense cuDNN", at_most=2 if active == 1 else None)
        target.at_least = 2.5 if active == 0.1 and layer == CONVOLUTIONS[0] else None
        name = f"Masked conv 256>{outputs} {size}x{size} on {height}x{width} {dtype}, "
        name += f"{active:.0%} active{' in blobs' * blobs}"
        yield Row(name, times, [target])
        if active <= 0.3:
            rivals = {"ours": ours, "im2col + GEMM": partial(_by_columns, x, mask, weight, bias)}
            yield Row(
                f"{name}, eager",
                on_gpu(rivals, graphs=False),
                [Target("im2col + GEMM", at_least=3)],
            )


GROUPS = [tin_shift, interlace, norm, norm_training, masked_conv]
