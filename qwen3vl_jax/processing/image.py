"""Reads a picture as a viewer shows it: upright, opaque, and in 8-bit RGB."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.processing import limits
from qwen3vl_jax.processing.sources import Fetch, File, describe, named, resolve

# Pillow's own limit lies below a 200-megapixel phone photo, and it can only be set for the whole process.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)

# Not all that Pillow knows: for EPS it would run Ghostscript on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "QOI", "PSD", "TGA")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(source: Any, fetch: Fetch | None = None) -> Image.Image:
    """From a path, URL, data URL, bytes, PIL image or array."""
    with named(describe(source) or "The picture"):
        return Picture(source, fetch).decode()


class Picture:
    """A picture whose size is known before its pixels are decoded."""

    def __init__(self, source: Any, fetch: Fetch | None = None) -> None:
        self._source: Image.Image | File
        if isinstance(source, Image.Image):
            self._source = source
        elif hasattr(source, "__array__"):
            self._source = _from_array(np.asarray(source))
        else:
            self._source = resolve(source, fetch)
            if self._source.size > limits.MAX_IMAGE_BYTES:
                raise InputError(f"It is over the limit of {limits.MAX_IMAGE_BYTES:,} bytes. Save it smaller.")
        with self._open() as image:
            check_pixels(*image.size)
            # Pillow turns a TIFF itself, and reports its size as turned.
            sideways = image.format != "TIFF" and self._peek_orientation(image) in (5, 6, 7, 8)
            self.width, self.height = image.size[::-1] if sideways else image.size

    def decode(self) -> Image.Image:
        with self._open() as image:
            image.load()
            turn = _UPRIGHT.get(_orientation(image))
            shown = _to_rgb(image)
            if turn is not None:
                shown = shown.transpose(turn)
                # Or the result would be turned again if it were passed back in.
                shown.info = {}
            return shown

    def _peek_orientation(self, image: Image.Image) -> int:
        if image.format == "PNG" and isinstance(self._source, File):
            # Pillow would decode the whole PNG, in case its metadata follows the pixels. Few have any there.
            with self._source.open() as stream:
                stream.seek(max(0, self._source.size - 2**18))
                if not re.search(b"eXIf|Raw profile type exif|tiff:Orientation", stream.read()):
                    return _orientation(image, Image.Image.getexif)
        return _orientation(image)

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        try:
            if isinstance(self._source, Image.Image):
                yield self._source
            else:
                with self._source.open() as stream:
                    yield Image.open(stream, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            raise InputError("It is damaged, or in a format that cannot be read. Save it as JPEG or PNG.") from None
        except Image.DecompressionBombError:
            raise InputError(f"It is over the limit of {limits.MAX_PIXELS:,} pixels. Scale it down.") from None
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, TypeError, struct.error) as error:
            raise InputError(f"The picture is damaged ({error}). Save or download it again.") from None


def check_pixels(width: int, height: int) -> None:
    if width * height > limits.MAX_PIXELS:
        raise InputError(f"{width} x {height} is over the limit of {limits.MAX_PIXELS:,} pixels. Scale it down.")


def _orientation(image: Image.Image, read_exif: Callable[[Image.Image], Image.Exif] | None = None) -> int:
    try:
        return (read_exif or type(image).getexif)(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        # A viewer shows a picture whose metadata is broken.
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Without its profile, ink is converted by a formula that makes it far too vivid.
        with suppress(ImageCms.PyCMSError):
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), _srgb(), outputMode="RGB") or image
    if image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _srgb() -> ImageCms.ImageCmsProfile:
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys at 255, which turns nearly all of them white."""
    values = np.asarray(image)
    grey = np.nan_to_num(values.astype(np.float32))
    # 32-bit modes state no range, so take the first usual one that holds the values.
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((top for top in ranges if grey.max(initial=0) <= top), grey.max(initial=0))
    grey = np.rint(grey.clip(0) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size or array.dtype.kind not in "buif":
        raise InputError(f"An array of {array.dtype} {array.shape} is not a picture. Give [height, width, channels].")
    if array.dtype != np.uint8:
        fractions = array.dtype.kind in "bf" and array.max() <= 1
        white = 1 if fractions else 65535 if array.dtype == np.uint16 else 255
        if not (array.min() >= 0 and array.max() <= white):
            raise InputError(f"Its values run from {array.min()} to {array.max()}. Give 0 to 255, or floats of 0 to 1.")
        array = np.rint(array * np.float32(255 / white)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
