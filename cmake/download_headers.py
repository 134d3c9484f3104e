"""Downloads the C headers of ONNX Runtime or TensorRT, for a build that has found none.

Usage: download_headers.py onnxruntime|tensorrt FOLDER
"""

import asyncio
import hashlib
import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path

ONNXRUNTIME_PACKAGE = "onnxruntime-cpp ==1.24.2 *cpu"
TENSORRT_HEADERS = "https://raw.githubusercontent.com/NVIDIA/TensorRT/v11.1/include/"
TENSORRT_SHA256 = {
    "NvInferImpl.h": "c6acddec7e286c18e9cd08511553c2015f99c487ca25717790e54e30c18ade79",
    "NvInferLegacyDims.h": "3e10fe5b85545f2e956e6935271badf0b1c72553b698000a61d46d69c5d53030",
    "NvInferPluginBase.h": "759f354754e64bf4d1e68d7df796c155c46f8a27541bf1912ba13e79a5a26fc2",
    "NvInferRuntime.h": "e78c2d49516a66f726864904386534f63eacf0ad75a6dfdde7dfa70adf39f797",
    "NvInferRuntimeBase.h": "ec38759dbf8a5538c4cd30890f1764658bc2dcec87e95ac18148e476cbe1671b",
    "NvInferRuntimeCommon.h": "eff4c0251cb4813bbc7fe34c6b28fdb6c08734c27ae53b07974d2557bf1431be",
    "NvInferRuntimePlugin.h": "d4db4236da9c03e543949247a75478b5ce68fc84eb30cd15b35081b94c8d8391",
    "NvInferVersion.h": "8648df4851fb2df1a15d7dfdae6454428c4b119055f65f6a98de8ff806977b2e",
}
TIMEOUT_SECONDS = 10


async def download_onnxruntime(folder: Path) -> None:
    from rattler import Client, Gateway
    from rattler.package_streaming import download_and_extract

    # Headers are the same on every processor.
    found = await Gateway().query(
        ["conda-forge"], ["linux-64"], [ONNXRUNTIME_PACKAGE], recursive=False
    )
    record = next(record for records in found for record in records)
    with tempfile.TemporaryDirectory() as package:
        await download_and_extract(Client(), record.url, Path(package), record.sha256)
        for header in Path(package).glob("include/**/session/onnxruntime_*c_api.h"):
            shutil.copy(header, folder)


def download_tensorrt(folder: Path) -> None:
    for name, checksum in TENSORRT_SHA256.items():
        with urllib.request.urlopen(TENSORRT_HEADERS + name, timeout=TIMEOUT_SECONDS) as response:
            content = response.read()
        if hashlib.sha256(content).hexdigest() != checksum:
            raise ValueError(f"{name} does not match its checksum")
        (folder / name).write_bytes(content)


def main(package: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if package == "onnxruntime":
            asyncio.run(download_onnxruntime(folder))
        else:
            download_tensorrt(folder)
    except Exception as error:
        sys.exit(f"Could not download the {package} headers: {error}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
