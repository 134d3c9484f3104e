"""What existing clients ask for, they get."""

import gzip
import json
import queue
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.http

import opgraft
from benchmarks.serving.servers import HOST, PATIENCE

from ..support.models import clip
from . import models
from .support import (
    NOT_FOUND,
    Client,
    assert_same,
    begin,
    call,
    floats,
    infer,
    message,
    post,
    refused,
    response,
    tensor,
)


@pytest.mark.parametrize("datatype", models.TYPES)
def test_every_datatype_comes_back_bit_for_bit(client, datatype):
    x = models.extremes(datatype)
    assert_same(client.infer(datatype, x=x), x)


@pytest.mark.parametrize("datatype", models.TYPES)
def test_every_datatype_as_json(server, datatype):
    x = models.extremes(datatype)
    if datatype == "BYTES":
        values = [[item.decode() for item in row] for row in x]
    else:
        values = (x.astype(float) if "P" in datatype or "F" in datatype else x).tolist()
    flat = [*values[0], *values[1]]
    for data in (values, flat):
        status, answer = post(server, datatype, tensor(data, (2, 3), datatype))
        assert status == 200
        assert answer["outputs"] == [
            {"name": "y", "datatype": datatype, "shape": [2, 3], "data": flat}
        ]


@pytest.mark.parametrize(
    ("datatype", "field"),
    [
        ("BOOL", "bool"),
        ("INT8", "int"),
        ("INT64", "int64"),
        ("UINT16", "uint"),
        ("UINT64", "uint64"),
        ("FP32", "fp32"),
        ("FP64", "fp64"),
    ],
)
def test_typed_contents_over_grpc(server, datatype, field):
    x = models.extremes(datatype)
    contents = {f"{field}_contents": x.ravel().tolist()}
    code, answer = call(server, message(datatype, x.shape, None, datatype, contents=contents))
    assert (code, answer.raw_output_contents[0]) == ("OK", x.tobytes())


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 300_001)])
def test_empty_small_and_large_tensors(client, shape):
    x = floats(*shape)
    assert_same(client.infer("double", x=x), 2 * x)


def test_a_scalar(server):
    status, answer = post(server, "scalar", tensor([3], ()))
    assert (status, answer["outputs"][0]["shape"], answer["outputs"][0]["data"]) == (200, [], [-3])


def test_chosen_outputs_and_ids(client):
    a, b = floats(2, 3), floats(2, 3, seed=1)
    wanted = [client.module.InferRequestedOutput("dot")]
    for name in ("1", "2", 'a "quoted" \\ 猫', "1"):
        inputs = client.inputs({"b": b, "a": a})
        result = client.plain.infer("pair", inputs, "1", wanted, request_id=name)
        answer = result.get_response()
        assert (answer["id"] if client.protocol == "http" else answer.id) == name
        assert result.as_numpy("sum") is None
        np.testing.assert_allclose(result.as_numpy("dot"), (a * b).sum(1), rtol=1e-5)


def test_json_and_binary_in_one_request(server):
    with Client(server, "http") as client:
        for seed in range(3):  # the same JSON with other bytes, then other JSON
            a, b = floats(2, 3, seed=seed // 2), floats(2, 3, seed=10 + seed)
            inputs = client.inputs({"a": a}, binary_data=False) + client.inputs({"b": b})
            wanted = [
                tritonclient.http.InferRequestedOutput("sum", binary_data=False),
                tritonclient.http.InferRequestedOutput("dot"),
            ]
            result = client.plain.infer("pair", inputs, outputs=wanted)
            assert result.get_output("sum")["data"] == (a + b).ravel().tolist()
            np.testing.assert_allclose(result.as_numpy("dot"), (a * b).sum(1), atol=1e-6)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests(client, algorithm):
    x = np.ones((2, 50_000), np.float32)
    keyword = ("request_" if client.protocol == "http" else "") + "compression_algorithm"
    result = client.plain.infer("double", client.inputs({"x": x}), **{keyword: algorithm})
    assert_same(result.as_numpy("y"), 2 * x)


def test_model_ready_names_its_model(server):
    status, body = server.ask("/v2/models/pair/ready")[:2]
    assert (status, json.loads(body)) == (200, {"name": "pair", "ready": True})


def test_health_and_metadata(client):
    plain, as_json = client.plain, {"as_json": True} if client.protocol == "grpc" else {}
    assert plain.is_server_live()
    assert plain.is_server_ready()
    assert plain.is_model_ready("pair", "1")
    assert not plain.is_model_ready("pair", "2")
    assert not plain.is_model_ready("absent")
    assert plain.get_server_metadata(**as_json)["version"] == opgraft.__version__

    metadata = plain.get_model_metadata("pair", **as_json)
    described = [
        (each["name"], each["datatype"], list(map(int, each["shape"])))
        for each in metadata["inputs"] + metadata["outputs"]
    ]
    rows = [(name, "FP32", [-1, 3]) for name in ("a", "b", "sum")]
    assert described == [*rows, ("dot", "FP32", [-1])]
    config = plain.get_model_config("BYTES", **as_json)
    assert config.get("config", config)["input"][0]["data_type"] == "TYPE_STRING"
    index = plain.get_model_repository_index(**as_json)
    names = [each["name"] for each in (index["models"] if as_json else index)]
    assert names == list(models.GRAPHS)
    with refused(NOT_FOUND, "there is no model 'absent'; served: BOOL, "):
        plain.get_model_metadata("absent")


def test_a_stream_goes_on_after_a_bad_request(server):
    answers, x = queue.Queue(), floats(1, 2)
    with Client(server, "grpc") as client:
        client.plain.start_stream(lambda result, error: answers.put(result or error))
        for array in (x, x[0], -x):
            client.plain.async_stream_infer("double", client.inputs({"x": array}))
        first, error, last = (answers.get(timeout=PATIENCE) for _ in range(3))
    assert_same(first.as_numpy("y"), 2 * x)
    assert "expected x of shape [n, m], got [2]" in error.message()
    assert_same(last.as_numpy("y"), -2 * x)


@pytest.mark.parametrize(
    "flags",
    [[], ["--http1.0"], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]],
    ids=str,
)
def test_curl(server, flags):
    url, body = f"http://{server.http}/v2/models/double/infer", json.dumps(tensor([1, 2], (1, 2)))
    output = subprocess.check_output(["curl", "-sSf", "--noproxy", "*", *flags, "-d", body, url])
    assert json.loads(output)["outputs"][0]["data"] == [2, 4]


def test_a_body_of_nothing_but_the_tensor(server):
    x = floats(2, 2, 3)
    headers = "Inference-Header-Content-Length: 0", "Content-Encoding: gzip"
    with begin(server, "frames", gzip.compress(x.tobytes()), *headers) as connection:
        answer = response(connection)
        text = answer.read(int(answer.getheader("Inference-Header-Content-Length")))
        assert json.loads(text)["outputs"][0]["shape"] == [4, 3]
        assert answer.read() == x.tobytes()


def test_a_connection_closes_when_its_client_asks(server):
    with begin(server, "double", json.dumps(tensor([1])).encode(), "Connection: close") as sock:
        assert b'"data":[2.0]' in response(sock).read()
        assert sock.recv(1) == b""


def test_an_exported_model_runs_our_kernels_without_torch(start, exported):
    model, path = exported
    server, x = start(path, "--name", "vidéo 1"), clip(3, 6, 5)
    with torch.no_grad():
        expected = model(x)
    names = [info.name for info in opgraft.load(path).outputs]
    for protocol in ("http", "grpc"):
        results = infer(server, protocol, "vidéo 1", outputs=names, x=x.numpy())
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-2 if torch.cuda.is_available() else 1e-4)
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "libopgraft_ort.so" in mapped
    assert "libtorch" not in mapped
    assert f"HTTP on {HOST}:" in server.log()


def test_metrics(start, protocol):
    server = start("double")
    infer(server, protocol, "double", x=floats(3, 2))
    infer(server, protocol, "double", x=floats(2, 2))
    with refused(NOT_FOUND, "no model"):
        infer(server, protocol, "a_label", x=floats(1, 1))
    assert server.metric("opgraft_requests_total", model="double", protocol=protocol) == 2
    assert server.metric("opgraft_requests_total") == 3
    assert server.metric("opgraft_errors_total", reason="not_found", protocol=protocol) == 1
    assert server.metric("opgraft_errors_total") == 1
    assert server.metric("opgraft_batch_size_sum", model="double") == 5
    bounds = "1.0", "2.0", "4.0", "+Inf"
    assert [server.metric("opgraft_batch_size_bucket", le=le) for le in bounds] == [0, 1, 2, 2]
    assert server.metric("process_resident_memory_bytes") > 0
    for name in ("queue", "compute"):
        assert server.metric(f"opgraft_{name}_seconds_count", model="double") == 2
        assert server.metric(f"opgraft_{name}_seconds_sum") > 0
    assert b"a_label" not in server.ask("/metrics")[1]
