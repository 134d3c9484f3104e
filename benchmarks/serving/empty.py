"""A grpc.aio server that answers each inference with nothing: a bound on one of our workers."""

import asyncio
import gc
from typing import Any

import grpc
import uvloop

from .servers import HOST


async def _answer(request: bytes, context: Any) -> bytes:
    return b""


async def _serve() -> None:
    server = grpc.aio.server()
    handlers = {"ModelInfer": grpc.unary_unary_rpc_method_handler(_answer)}
    server.add_registered_method_handlers("inference.GRPCInferenceService", handlers)
    port = server.add_insecure_port(f"{HOST}:0")
    await server.start()
    gc.disable()
    print(f"Ready: HTTP on none:0, gRPC on {HOST}:{port}, for ever", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve())
