"""A bad request gets the right status and hears what was expected. The server stays up."""

import gzip
import json
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.serving.servers import HOST, PATIENCE

from .support import (
    INVALID,
    NOT_FOUND,
    TOO_LARGE,
    assert_same,
    call,
    floats,
    message,
    post,
    refused,
    response,
    tensor,
)

X = floats(2, 3)
LENGTH = "Inference-Header-Content-Length"


@pytest.mark.parametrize(
    ("model", "feeds", "statuses", "words"),
    [
        ("absent", {"x": X}, NOT_FOUND, "there is no model 'absent'"),
        ("pair", {"x": X}, INVALID, "has no input 'x'; its inputs are a, b"),
        ("pair", {"a": X}, INVALID, r"missing input b: float32 \[n, 3\]"),
        ("double", {"x": X.astype(float)}, INVALID, "expected x to be FP32, got 'FP64'"),
        ("pair", {"a": X, "b": X.T}, INVALID, r"expected b of shape \[n, 3\], got \[3, 2\]"),
        ("double", {"x": X[0]}, INVALID, r"expected x of shape \[n, m\], got \[3\]"),
        ("pair", {"a": X, "b": floats(3, 3)}, INVALID, r"takes a: .* failed on a \[2, 3\], b \[3,"),
        ("lookup", {"x": np.array([[4]])}, INVALID, r"idx=4 must be within .*\[-4,3\]"),
        ("BYTES", {"x": np.array([[b"\xff"]], object)}, INVALID, "expected x to hold UTF-8"),
        ("double", {"x": floats(0, 2**40)}, TOO_LARGE, "at most 33554432 elements"),
    ],
)
def test_a_wrong_tensor(client, model, feeds, statuses, words):
    with refused(statuses, words):
        client.infer(model, **feeds)
    assert_same(client.infer("double", x=X), 2 * X)


def test_a_wrong_byte_count(client):
    inputs = client.inputs({"x": X})
    inputs[0].set_shape([2, 4])
    with refused(INVALID, r"expected 32 bytes for x, which is FP32 \[2, 4\], got 24"):
        client.plain.infer("double", inputs)


def test_a_wrong_version_output_or_extension(client):
    inputs, output = client.inputs({"x": X}), client.module.InferRequestedOutput
    with refused(NOT_FOUND, "only version 1, not '2'"):
        client.plain.infer("double", inputs, "2")
    with refused(INVALID, "no output 'z'; its outputs are y"):
        client.plain.infer("double", inputs, outputs=[output("z")])
    with refused(INVALID, "names the input x twice"):
        client.plain.infer("double", inputs * 2)
    with refused(INVALID, "y asks for classification"):
        client.plain.infer("double", inputs, outputs=[output("y", class_count=2)])
    inputs[0].set_shared_memory("region", 24)
    with refused(INVALID, "x asks for shared memory"):
        client.plain.infer("double", inputs)


def sized(size):
    return json.dumps(tensor(None, parameters={"binary_data_size": size})).encode()


@pytest.mark.parametrize(
    ("model", "body", "words"),
    [
        ("double", b"", "expected JSON"),
        ("double", b'{"inputs": [', "expected JSON"),
        ("double", b"\xff\xfe\xfd", "expected JSON"),
        ("double", b"[]", "expected a JSON object with 'inputs'"),
        ("double", {"inputs": {}}, "expected 'inputs' to be a list"),
        ("double", {"inputs": [1]}, "expected a JSON object with 'name'"),
        ("double", tensor([1]) | {"id": 5}, "expected 'id' to be a string"),
        ("double", b"[" * 100_000, "nested at most 40 deep"),
        ("double", tensor(None), "either 'data' or a 'binary_data_size'"),
        ("double", tensor([1, 2]), "expected 1 values for x"),
        ("double", tensor([[1, 2], [3]], (2, 2)), "nested as [2, 2]"),
        ("double", tensor([1], (-1, -1)), "none of them negative"),
        ("double", tensor([1], (1.0, True)), "as a list of sizes"),
        ("double", tensor(["1"]), "to hold FP32 values, got '1'"),
        ("double", tensor([10**400]), "too large"),
        ("FP16", tensor([70_000], datatype="FP16"), "70000, which is too large"),
        ("INT8", tensor([128], datatype="INT8"), "from -128 to 127"),
        ("UINT64", tensor([-1], datatype="UINT64"), "from 0 to"),
        ("INT32", tensor([1.5], datatype="INT32"), "to hold INT32 values, got 1.5"),
        ("BOOL", tensor([2], datatype="BOOL"), "to hold BOOL values, got 2"),
        ("BYTES", tensor(["\ud800"], datatype="BYTES"), "UTF-8"),
        ("double", sized(4), "expected 4 bytes of binary data after the JSON, got 0"),
        ("double", sized(-4), "binary_data_size of x in bytes, got -4"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_json(server, model, body, words):
    status, answer = post(server, model, body)
    assert status == 400
    assert words in answer["error"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (sized(4) + bytes(5), {LENGTH: len(sized(4))}, 400, "4 bytes of binary data"),
        (sized(4), {LENGTH: 9999}, 400, "within the body's"),
        (sized(4), {LENGTH: "-1"}, 400, "to be a number"),
        (bytes(4), {LENGTH: 0}, 400, "at most one dynamic axis"),
        (b"{}", {"Content-Encoding": "gzip"}, 400, "cannot decompress"),
        (gzip.compress(b"{}")[:-3], {"Content-Encoding": "gzip"}, 400, "one whole gzip"),
        (b"{}", {"Content-Encoding": "br"}, 415, "gzip or deflate, got 'br'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_framing(server, body, headers, status, words):
    got, answer = post(server, "double", body, headers)
    assert got == status
    assert words in answer["error"]


def test_brackets_in_text_are_not_nesting(server):
    text = '\\"[{' * 100
    status, answer = post(server, "BYTES", tensor([text], datatype="BYTES"))
    assert (status, answer["outputs"][0]["data"]) == (200, [text])


def test_half_a_character_in_a_name(server):
    assert post(server, "double", tensor([1], name="\ud800"))[0] == 400
    assert post(server, "double", tensor([1]) | {"id": "\ud800"})[1]["id"] == "\ud800"


@pytest.mark.parametrize(
    ("wire", "words"),
    [
        (b"\xff" * 9, "does not parse"),
        (b"\xff" * 100_000, "does not parse"),
        (message("double", [1, 1]), "raw_input_contents or fp32_contents"),
        (message("double", [-1, -1], bytes(4)), "none of them negative"),
        (message("double", [1, 1], bytes(4), contents={"fp32_contents": [1]}), "no other contents"),
        (message("FP16", [1, 1], None, "FP16"), "in raw_input_contents, as it is FP16"),
        (message("INT8", [1, 1], None, "INT8", contents={"int_contents": [300]}), "-128 to 127"),
        (message("BYTES", [1, 1], b"\xff\xff\xff\xffa", "BYTES"), "to be 1 strings"),
        (message("double", [1, 1], bytes(4), name="猫" * 9000), "has no input '猫猫"),
    ],
    ids=lambda value: ascii(value) if isinstance(value, str) else "",
)
def test_bad_messages(server, wire, words):
    code, details = call(server, wire)
    assert code == "INVALID_ARGUMENT"
    assert words in details


def test_a_request_never_names_a_file(server, files):
    name = str(files["double"]).replace("/", "%2F").replace(" ", "%20")
    assert post(server, name, tensor([1]))[0] == 404
    assert call(server, message(str(files["double"]), [1, 1], bytes(4)))[0] == "NOT_FOUND"
    assert server.ask(f"/v2/repository/models/{name}/load", "{}")[0] == 404


def test_a_wrong_method_or_no_http_at_all(server):
    assert server.ask("/v2/models/double/infer")[0] == 405
    assert server.ask("/v2/health/live", "{}")[0] == 405
    with socket.create_connection((HOST, server.http_port), PATIENCE) as connection:
        connection.sendall(b"\x00 nonsense\r\n\r\n")
        assert response(connection).status == 400


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("key", ["name", "datatype", "shape", "data", "parameters", "outputs"])
@given(value=ANYTHING)
def test_no_json_value_is_a_server_error(server, key, value):
    request = tensor([1]) | {key: value} if key == "outputs" else tensor([1])
    request["inputs"][0][key] = value
    assert post(server, "double", request)[0] in (200, 400, 413)
