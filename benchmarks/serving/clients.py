"""Clients that do as little as they can, since they share the cores with the server."""

import asyncio
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from .servers import HOST, Server

_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)
_JSON_LENGTH = re.compile(rb"\ninference-header-content-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Tensor:
    """As it is sent, which need not make sense."""

    name: str
    datatype: str
    shape: list[int]
    content: bytes

    @staticmethod
    def of(name: str, array: NDArray[Any]) -> "Tensor":
        return Tensor(name, np_to_triton_dtype(array.dtype), list(array.shape), array.tobytes())

    def header(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}


@dataclass(frozen=True)
class Answer:
    status: str  # "OK", an HTTP status, or a gRPC code
    text: str  # the request's id, or the error
    outputs: Mapping[str, NDArray[Any]]


def _array(datatype: str, shape: Any, content: Any, offset: int = 0) -> NDArray[Any]:
    dtype, shape = triton_to_np_dtype(datatype), tuple(shape)
    return np.ndarray(shape, dtype, content, offset)


class Http:
    """One connection that is kept alive."""

    async def open(self, server: Server) -> None:
        self._reader, self._writer = await asyncio.open_connection(HOST, server.http_port)

    async def close(self) -> None:
        self._writer.close()

    @staticmethod
    def wrap(model: str, body: bytes, *headers: str) -> bytes:
        start = f"POST /v2/models/{model}/infer HTTP/1.1", f"Host: {HOST}"
        return (
            "\r\n".join([*start, *headers, f"Content-Length: {len(body)}\r\n\r\n"]).encode() + body
        )

    @staticmethod
    def encode(model: str, request_id: str, tensors: list[Tensor]) -> bytes:
        inputs = [
            t.header() | {"parameters": {"binary_data_size": len(t.content)}} for t in tensors
        ]
        request = {"id": request_id, "inputs": inputs, "parameters": {"binary_data_output": True}}
        text = json.dumps(request).encode()
        body = b"".join([text, *(tensor.content for tensor in tensors)])
        return Http.wrap(model, body, f"Inference-Header-Content-Length: {len(text)}")

    async def send(self, wire: bytes) -> Any:
        self._writer.write(wire)
        head = await self._reader.readuntil(b"\r\n\r\n")
        return head, await self._reader.readexactly(int(_LENGTH.findall(head)[0]))

    @staticmethod
    def decode(reply: Any) -> Answer:
        head, body = reply
        offset = int([*_JSON_LENGTH.findall(head), len(body)][0])
        status, message, outputs = head.split()[1].decode(), json.loads(body[:offset]), {}
        if status != "200":
            return Answer(status, message["error"], {})
        for entry in message["outputs"]:
            if "data" in entry:
                values = np.array(entry["data"], triton_to_np_dtype(entry["datatype"]))
                outputs[entry["name"]] = values.reshape(entry["shape"])
            else:
                outputs[entry["name"]] = _array(entry["datatype"], entry["shape"], body, offset)
                offset += entry["parameters"]["binary_data_size"]
        return Answer("OK", message["id"], outputs)


class Grpc:
    """One channel, with a connection of its own."""

    async def open(self, server: Server) -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        self._channel = grpc.aio.insecure_channel(server.grpc, options)
        self._infer: Any = self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        await self._channel.channel_ready()

    async def close(self) -> None:
        await self._channel.close()

    @staticmethod
    def encode(model: str, request_id: str, tensors: list[Tensor]) -> bytes:
        request = service_pb2.ModelInferRequest(
            model_name=model,
            id=request_id,
            inputs=[tensor.header() for tensor in tensors],
            raw_input_contents=[tensor.content for tensor in tensors],
        )
        return bytes(request.SerializeToString())

    async def send(self, wire: bytes) -> Any:
        try:
            return await self._infer(wire)
        except grpc.aio.AioRpcError as error:
            return Answer(error.code().name, error.details() or "", {})

    @staticmethod
    def decode(reply: Any) -> Answer:
        if isinstance(reply, Answer):
            return reply
        message = service_pb2.ModelInferResponse.FromString(reply)
        pairs = zip(message.outputs, message.raw_output_contents, strict=True)
        outputs = {entry.name: _array(entry.datatype, entry.shape, raw) for entry, raw in pairs}
        return Answer("OK", message.id, outputs)
