"""From a JPEG or PNG file to a model's input."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from .._errors import InputError, summary
from .._files import PathLike, require_file
from .._onnx.pictures import Preparation

Size = tuple[int, int]  # height and width


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip
        values = np.asarray(picture)
        clear = values == picture.info.get("transparency", -1)
        picture = Image.fromarray(np.where(clear, 255, np.rint(values / 257)).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def as_viewed(picture: Image.Image) -> Image.Image:
    return _as_rgb(ImageOps.exif_transpose(picture))


def read_picture(path: PathLike) -> Image.Image:
    """Reads a picture as a viewer shows it.

    Args:
        path: A JPEG or PNG file.

    Returns:
        An 8-bit RGB image. It is turned as its EXIF says, and transparent parts are white.

    Example:
        >>> runtime.read_picture("photo.jpg").mode
        'RGB'
    """
    with require_file(path).open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of odd EXIF entries, and of sizes that are allowed
        try:
            return as_viewed(Image.open(file, formats=("JPEG", "PNG")))
        except UnidentifiedImageError as error:
            raise InputError(f"{path} is truncated, or is not a JPEG or PNG picture") from error
        except (Image.DecompressionBombError, MemoryError) as error:
            raise InputError(f"{path} is too large to read: {summary(error)}") from error
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{path} is truncated or damaged: {summary(error)}") from error


@dataclass(frozen=True)
class Prepared:
    array: NDArray[np.float32]
    """[3, height, width]."""
    filled: Size
    """The height and width that the picture takes up, from the top left."""


def normalized(pixels: NDArray[Any], preparation: Preparation) -> NDArray[np.float32]:
    """[..., 3, H, W] from 0 to 255, in the model's own range."""
    mean, std = np.array([preparation.mean, preparation.std], np.float32)[..., None, None]
    values = (pixels.astype(np.float32) * np.float32(preparation.scale) - mean) / std
    return np.ascontiguousarray(values, np.float32)


def prepare_picture(picture: Image.Image, preparation: Preparation, size: Size) -> Prepared:
    """Resizes, pads and normalises a picture.

    Args:
        picture: What `read_picture` gave.
        preparation: What `preparation_in` gave.
        size: The height and width of the model's input.

    Returns:
        An object whose `array` is float32 [3, height, width], and whose `filled` is the height and
        width that the picture takes up, from the top left.

    Example:
        >>> picture = runtime.read_picture("photo.jpg")
        >>> runtime.prepare_picture(picture, runtime.Preparation(), (320, 320)).array.shape
        (3, 320, 320)
    """
    height, width = size
    if min(size) < 1:
        raise InputError(f"expected a height and width of at least 1, got {height}x{width}")
    if preparation.fit == "pad":
        factor = min(height / picture.height, width / picture.width)
        height, width = (max(round(side * factor), 1) for side in (picture.height, picture.width))
    pixels = np.asarray(_as_rgb(picture).resize((width, height), Image.Resampling.BILINEAR))
    canvas = np.full((*size, 3), preparation.pad_value, np.float32)
    canvas[:height, :width] = pixels[..., ::-1] if preparation.channels == "bgr" else pixels
    return Prepared(normalized(canvas.transpose(2, 0, 1), preparation), (height, width))
