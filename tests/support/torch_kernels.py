"""Stand-ins for torch's own CUDA kernels, which have no PTX to interpret.

Each copies its tensors to the host, runs torch's CPU kernel and copies the results back. Our
operators, and torch's allocator, streams, graphs and dense copies, are left as they are.
"""

import ctypes
import functools
import warnings

import torch
import torchvision  # noqa: F401  (registers its operators)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from opgraft.testing.simulator import library

# These launch no kernel.
KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "is_pinned", "_pin_memory"),
}
# These have no CUDA kernel of their own, but choose one by the device.
ADDED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
MIXING_DEVICES = ("copy_", "index", "_index_put")
HOST_TO_DEVICE = 1


def _stream(device):
    return ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)


def _download(storage):
    host = torch.UntypedStorage(storage.nbytes())
    if storage.nbytes():
        with torch.cuda.device(storage.device):
            addresses = map(ctypes.c_void_p, (host.data_ptr(), storage.data_ptr()))
            size = ctypes.c_size_t(storage.nbytes())
            assert not library().simulator_read(*addresses, size, _stream(storage.device))
    return host


def _upload(storage, host):
    with torch.cuda.device(storage.device):
        addresses = map(ctypes.c_void_p, (storage.data_ptr(), host.data_ptr()))
        size = ctypes.c_size_t(host.nbytes())
        assert not library().cudaMemcpyAsync(
            *addresses, size, HOST_TO_DEVICE, _stream(storage.device)
        )


def _laid_out_like(tensor, storage):
    made = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return made.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Twins:
    """Host copies of one call's tensors. Those that share memory on the device still do."""

    def __init__(self, device):
        self._device, self._storages, self._twins, self._originals = device, {}, {}, {}

    def on_host(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        if id(value) not in self._twins:
            storage = value.untyped_storage()
            if storage not in self._storages:
                self._storages[storage] = _download(storage)
            self._twins[id(value)] = _laid_out_like(value, self._storages[storage])
        return self._twins[id(value)]

    def write_back(self, tensor):
        twin = self.on_host(tensor)
        self._originals[id(twin)] = tensor
        if twin is tensor:
            return
        if twin.shape != tensor.shape:  # an `out` argument
            tensor.resize_(twin.shape).as_strided_(twin.shape, twin.stride())
        _upload(tensor.untyped_storage(), twin.untyped_storage())

    def on_device(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._originals:
            return self._originals[id(value)]
        storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device=self._device)
        _upload(storage, value.untyped_storage())
        return _laid_out_like(value, storage)


def _run_on_host(op, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()}
    if len(devices) > 1 and not op.__name__.startswith(MIXING_DEVICES):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}: {devices}")
    named = [tensor.device for tensor in tensors if tensor.is_cuda] + [kwargs.get("device")]
    twins = _Twins(named[0] or torch.device("cuda"))

    formals = op._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    # The dispatcher hands a wrapped number to Python as a number, which needs another overload.
    unwrapped = any(
        str(formal.type) == "Tensor" and isinstance(given.get(formal.name), int | float)
        for formal in formals
    )
    host_args, host_kwargs = tree_map(twins.on_host, (args, kwargs))
    if op.name() == "torchvision::nms":  # only its CUDA kernel takes float16, which it widens
        host_args = tree_map_only(torch.Tensor, torch.Tensor.float, host_args)
    result = (op.overloadpacket if unwrapped else op)(*host_args, **host_kwargs)
    for formal in formals:
        # Batch norm's schemas do not admit that it writes its running statistics.
        if (formal.alias_info and formal.alias_info.is_write) or formal.name.startswith("running_"):
            for tensor in tree_leaves(given.get(formal.name)):
                if tensor is not None:
                    twins.write_back(tensor)
    return tree_map(twins.on_device, result)


def _copy(own_kernel, keys, target, source, non_blocking=False):
    """A dense copy within one dtype is torch's own, so that it is as late as on a GPU."""
    dense = isinstance(source, torch.Tensor) and target.is_contiguous() and source.is_contiguous()
    if dense and (target.shape, target.dtype) == (source.shape, source.dtype):
        return own_kernel.call_boxed(keys, target, source, non_blocking)
    return _run_on_host(torch.ops.aten.copy_.default, target, source)


@functools.cache
def install():
    torch.backends.cudnn.enabled = False
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "torchvision")}
    own_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        for full_name in ADDED | set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")):
            namespace, name = full_name.split("::")
            packet, _, overload = name.partition(".")
            if namespace not in libraries or packet in KEPT:
                continue
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            copies = name == "copy_"
            kernel = (
                functools.partial(_copy, own_copy)
                if copies
                else functools.partial(_run_on_host, op)
            )
            libraries[namespace].impl(name, kernel, "CUDA", with_keyset=copies, allow_override=True)
    return libraries  # the overrides last as long as these
