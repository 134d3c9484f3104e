"""Adds the QuantizeLinear and DequantizeLinear nodes.

Everything is symmetric INT8, with a scale for each output channel of a weight, and biases stay in
float32. That is the one form that both TensorRT and ONNX Runtime take.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...runtime._checking.skeleton import Skeleton, store, weights_file
from ._layers import Layer, Plan

_LARGEST = 127


def _scale_for(peak: Any) -> Any:
    return np.maximum(np.float32(peak) / _LARGEST, np.finfo(np.float32).tiny, dtype=np.float32)


def _parameters(name: str, scale: Any) -> list[onnx.TensorProto]:
    arrays = {"scale": np.asarray(scale), "zero_point": np.zeros(np.shape(scale), np.int8)}
    return [numpy_helper.from_array(array, f"{name}/{role}") for role, array in arrays.items()]


def _weight_key(layer: Layer) -> str:
    return f"{layer.weight.name}/int8_{layer.axis}"


class _Edit:
    def __init__(self, model: onnx.ModelProto, peaks: Mapping[str, float]) -> None:
        self._graph, self._peaks = model.graph, peaks
        self._made: set[str] = set()  # the inputs and weights that have been quantised
        self._results: set[str] = set()  # those that are quantised for all their readers
        del self._graph.node[:]

    def _round_trip(self, source: str, result: str, peak: float) -> None:
        parameters = _parameters(result, _scale_for(peak))
        self._graph.initializer.extend(parameters)
        names, integers = [each.name for each in parameters], f"{result}/int8"
        for op_type, given, made in (
            ("QuantizeLinear", source, integers),
            ("DequantizeLinear", integers, result),
        ):
            node = helper.make_node(op_type, [given, *names], [made], f"{result}/{op_type}")
            self._graph.node.append(node)

    def as_input(self, name: str) -> str:
        """Each reader has a pair of its own, without which ONNX Runtime would not fuse it."""
        if name in self._results:
            return name
        self._made.add(name)
        rounded = f"{name}/rounded_{len(self._graph.node)}"
        self._round_trip(name, rounded, self._peaks[name])
        return rounded

    def has(self, name: str) -> bool:
        return name in self._made or name in self._results

    def weight(self, layer: Layer, tensors: list[onnx.TensorProto]) -> str:
        if (key := _weight_key(layer)) not in self._made:
            self._made.add(key)
            self._graph.initializer.extend(tensors)
        name, inputs = f"{layer.output}/weight", [each.name for each in tensors]
        node = helper.make_node("DequantizeLinear", inputs, [name], name, axis=layer.axis)
        self._graph.node.append(node)
        return name

    def add(self, node: onnx.NodeProto, inputs: list[str], ranged_like: str | None) -> None:
        """`inputs` replace the first of the node's own."""
        added, result = self._graph.node.add(), node.output[0]
        added.CopyFrom(node)
        added.input[: len(inputs)] = inputs
        if ranged_like and self._peaks[ranged_like]:
            added.output[0] = f"{result}/exact"
            self._results.add(result)
            self._round_trip(added.output[0], result, self._peaks[ranged_like])


class Quantizer:
    """Makes copies of a model in which chosen layers are quantised."""

    def __init__(self, skeleton: Skeleton, plan: Plan, peaks: Mapping[str, float]) -> None:
        self._skeleton, self._plan, self._peaks = skeleton, plan, peaks
        self._weights: dict[str, list[onnx.TensorProto]] = {}
        with weights_file(skeleton.folder) as file:
            for key, layer in {_weight_key(each): each for each in plan.layers}.items():
                weights = layer.weights()
                others = tuple(axis for axis in range(weights.ndim) if axis != layer.axis)
                peak = np.abs(weights).max(others, keepdims=True)
                scale = _scale_for(np.where(peak > 0, peak, 1))
                integers = np.rint(weights / scale).clip(-_LARGEST, _LARGEST).astype(np.int8)
                tensor = onnx.TensorProto(name=key, data_type=onnx.TensorProto.INT8)
                tensor.dims.extend(integers.shape)
                store(tensor, file, [integers.tobytes()])
                self._weights[key] = [tensor, *_parameters(key, scale.ravel())]

    def with_layers(self, names: Collection[str]) -> Skeleton:
        plan, model = self._plan, self._skeleton.copy_model()
        layers = {layer.output: layer for layer in plan.layers if layer.name in names}
        edit = _Edit(model, self._peaks)
        for node in self._skeleton.model.graph.node:
            result, inputs = node.output[0], []
            if layer := layers.get(result):
                weight = edit.weight(layer, self._weights[_weight_key(layer)])
                inputs = [edit.as_input(layer.input), weight]
            elif result in plan.sums and all(map(edit.has, node.input)):
                inputs = [edit.as_input(name) for name in node.input]
            edit.add(node, inputs, plan.ranged_like.get(result) if inputs else None)
        return self._skeleton.edited(model)
