"""Stand-ins for the CUDA driver and for full TensorRT, so that the code around them can be tested.

Device memory is host memory, and an engine is its ONNX model, run by ONNX Runtime. Each driver
call also goes through the real cuda-bindings function, which checks its arguments. They prove
nothing about TensorRT itself: the `gpu` tests do that.
"""

import contextlib
import ctypes
import pickle
import types

import numpy as np
import onnx
import tensorrt_rtx as real
from cuda.bindings import driver as bindings

from opgraft.runtime._model import interface, our_nodes
from opgraft.runtime._onnx_runner import OnnxRunner

HEADER = b"ftrt".ljust(24, b"\0")


def view(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class Driver:
    def __init__(self):
        self.calls, self.memory, self._streams = [], {}, iter(range(100, 999))

    def allocate(self, size):
        block = np.full(size + 256, 0xFF, np.uint8)
        address = -(-block.ctypes.data // 256) * 256
        self.memory[address] = block
        return address

    def _results(self, name, args):
        if name == "cuMemAlloc":
            return [bindings.CUdeviceptr(self.allocate(args[0]))]
        if name == "cuMemFree":
            self.memory.pop(args[0], None)
        if name.startswith("cuMemcpy"):
            ctypes.memmove(*args[:3])
        return {
            "cuCtxGetCurrent": lambda: [bindings.CUcontext(0)],
            "cuDeviceGetCount": lambda: [1],
            "cuDeviceGet": lambda: [bindings.CUdevice(0)],
            "cuDevicePrimaryCtxRetain": lambda: [bindings.CUcontext(1)],
            "cuPointerGetAttribute": lambda: [0],
            "cuEventCreate": lambda: [bindings.CUevent(1)],
            "cuStreamCreate": lambda: [bindings.CUstream(next(self._streams))],
        }.get(name, list)()

    def __getattr__(self, name):
        function = getattr(bindings, name)
        if not name.startswith("cu"):
            return function

        def call(*args):
            with contextlib.suppress(RuntimeError):  # there is no driver behind it
                function(*args)
            self.calls.append((name, *args))
            return bindings.CUresult.CUDA_SUCCESS, *self._results(name, args)

        return call


class ForeignArray:
    """Another library's device array."""

    def __init__(self, driver, array, offset=0, **described):
        self.address = driver.allocate(array.nbytes + offset) + offset
        self.host = view(self.address, array.shape, array.dtype)
        self.host[...] = array
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.address, False),
            "version": 3,
        } | described


class IExecutionContext:
    profiler = None

    def __init__(self, engine):
        self._engine, self._addresses, self._allocators = engine, {}, {}
        self._shapes = {info.name: info.shape for info in engine._inputs}

    def _evaluate(self, read):
        feeds = {i.name: read(i.name, self._shapes[i.name], i.dtype) for i in self._engine._inputs}
        return self._engine._runner.run(feeds)

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address > 0 and address % 256 == 0

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator

    def infer_shapes(self):
        return []

    def get_tensor_shape(self, name):
        shapes = [
            self._evaluate(lambda _, s, d, f=fill: f(s, d))[name].shape
            for fill in (np.zeros, np.ones)
        ]
        return [a if a == b else -1 for a, b in zip(*shapes, strict=True)]

    def execute_async_v3(self, stream):
        self._stream = stream
        if self.profiler:
            self.profiler.report_layer_time("everything", 1.5)
        for name, result in self._evaluate(lambda n, s, d: view(self._addresses[n], s, d)).items():
            if allocator := self._allocators.get(name):
                self._addresses[name] = allocator.reallocate_output_async(
                    name, 0, result.nbytes, 256, stream
                )
                allocator.notify_shape(name, result.shape)
            view(self._addresses[name], result.shape, result.dtype)[...] = result
        return True


class ICudaEngine:
    def __init__(self, content, profile):
        model = onnx.load_from_string(content)
        inferred = {value.name: value for value in model.graph.value_info}
        for output in model.graph.output:  # TensorRT works out the rank of each
            output.CopyFrom(inferred.get(output.name, output))
        self._inputs, outputs = interface(model)
        self._tensors = {info.name: info for info in self._inputs + outputs}
        self._runner, self._profile = OnnxRunner(model, kernels="all"), profile

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return (
            real.TensorIOMode.INPUT
            if self._tensors[name] in self._inputs
            else real.TensorIOMode.OUTPUT
        )

    def get_tensor_dtype(self, name):
        return getattr(real, self._tensors[name].dtype.name)

    def get_tensor_shape(self, name):
        return real.Dims([-1 if isinstance(d, str) else d for d in self._tensors[name].shape])

    def get_tensor_location(self, name):
        return real.TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, index):
        return list(map(real.Dims, self._profile[name]))

    def create_execution_context(self):
        return IExecutionContext(self)


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, content):
        try:
            return ICudaEngine(*pickle.loads(content[len(HEADER) :]))
        except pickle.UnpicklingError:
            return self._logger.log(real.ILogger.ERROR, "Size specified in header\ndoes not match")


class OnnxParser:
    """Like TensorRT 10.1's, it makes a plugin only of a node that has no body."""

    def __init__(self, network, logger):
        self._network = network

    def parse(self, content, path):
        model = onnx.load_from_string(content)
        bodies = {function.name for function in model.functions}
        plugins = [node.name for node in our_nodes(model) if node.op_type not in bodies]
        layers = [
            types.SimpleNamespace(name=name, type=real.LayerType.PLUGIN_V3) for name in plugins
        ]
        vars(self._network).update(
            content=content, num_layers=len(layers), get_layer=layers.__getitem__
        )
        return True


class IBuilderConfig:
    """Its timing cache gains a byte with each build."""

    def add_optimization_profile(self, profile):
        return 0

    def clear_flag(self, flag):
        assert flag == real.BuilderFlag.TF32

    def create_timing_cache(self, content):
        return (
            None if content.strip(b"+") else types.SimpleNamespace(serialize=lambda: content + b"+")
        )

    def set_timing_cache(self, cache, ignore_mismatch):
        return True


class Builder:
    def __init__(self, logger):
        self._profile = {}

    def create_network(self, flags):
        return types.SimpleNamespace()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return types.SimpleNamespace(
            set_shape=lambda name, *three: self._profile.update({name: three})
        )

    def build_serialized_network(self, network, config):
        return HEADER + pickle.dumps((network.content, self._profile))


FAKED = [Builder, IBuilderConfig, OnnxParser, Runtime, ICudaEngine, IExecutionContext]


def tensorrt():
    module, loaded = types.ModuleType("tensorrt"), []
    registry = types.SimpleNamespace(
        get_creator=lambda *_: loaded[0] if loaded else None,
        load_library=lambda path: loaded.append(path) or path,
    )
    vars(module).update({name: value for name, value in vars(real).items() if name[0] != "_"})
    vars(module).update({kind.__name__: kind for kind in FAKED})
    vars(module).update(__version__="11.1.0", get_plugin_registry=lambda: registry, loaded=loaded)
    return module
