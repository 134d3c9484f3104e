"""One face for tritonclient's two protocols, and ways to talk past it."""

import contextlib
import json
import socket
import subprocess
import time
from http.client import HTTPResponse

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.serving.servers import HOST, OPGRAFT, PATIENCE

INVALID = "400", "StatusCode.INVALID_ARGUMENT"
NOT_FOUND = "404", "StatusCode.NOT_FOUND"
TOO_LARGE = "413", "StatusCode.RESOURCE_EXHAUSTED"
UNAVAILABLE = "503", "StatusCode.UNAVAILABLE"
INFER = "/inference.GRPCInferenceService/ModelInfer"


class Client:
    """It belongs to the thread that makes it."""

    def __init__(self, server, protocol):
        self.protocol, self.module = protocol, getattr(tritonclient, protocol)
        patient = {"network_timeout": PATIENCE} if protocol == "http" else {}
        self.plain = self.module.InferenceServerClient(getattr(server, protocol), **patient)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.plain.close()

    def inputs(self, feeds, **options):
        inputs = []
        for name, array in feeds.items():
            datatype = np_to_triton_dtype(array.dtype)
            inputs.append(self.module.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array, **options)
        return inputs

    def infer(self, model, outputs=("y",), **feeds):
        result = self.plain.infer(model, self.inputs(feeds))
        arrays = [result.as_numpy(name) for name in outputs]
        return arrays if len(arrays) > 1 else arrays[0]


def infer(server, protocol, model, **feeds):
    with Client(server, protocol) as client:
        return client.infer(model, **feeds)


@contextlib.contextmanager
def refused(statuses, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        yield
    assert caught.value.status() in statuses


def post(server, model, request, headers=None):
    body = json.dumps(request) if isinstance(request, dict) else request
    status, answer = server.ask(f"/v2/models/{model}/infer", body, headers)
    return status, json.loads(answer)


def tensor(data, shape=(1, 1), datatype="FP32", **more):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data} | more]}


def message(model, shape, raw=None, datatype="FP32", **more):
    inputs = [{"name": "x", "datatype": datatype, "shape": shape} | more]
    contents = [] if raw is None else [raw]
    request = service_pb2.ModelInferRequest(
        model_name=model, inputs=inputs, raw_input_contents=contents
    )
    return request.SerializeToString()


def channel(server):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(server.grpc, options)


def call(server, wire, **options):
    """The code's name, and the response or the error's text."""
    with channel(server) as opened:
        try:
            answer = opened.unary_unary(INFER)(wire, timeout=PATIENCE, **options)
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return "OK", service_pb2.ModelInferResponse.FromString(answer)


def begin(server, model, body, *headers, length=None):
    """A connection that has sent a request, or only its start if `length` says more."""
    connection = socket.create_connection((HOST, server.http_port), PATIENCE)
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", f"Host: {HOST}", *headers]
    lines.append(f"Content-Length: {length or len(body)}")
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
    return connection


def response(connection):
    answer = HTTPResponse(connection)
    answer.begin()
    return answer


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def mistake(*args):
    """The one line that a failing command prints, after any progress."""
    command = [*OPGRAFT, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr.strip()


def assert_same(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert (
        got.tolist() == want.tolist() if want.dtype == object else got.tobytes() == want.tobytes()
    )


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
