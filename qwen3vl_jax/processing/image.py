"""Reads a picture as a viewer shows it: upright, opaque, and in 8-bit RGB."""

import importlib
import io
import math
import re
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageSequence

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.processing import limits
from qwen3vl_jax.processing.sources import Fetch, File, describe, named, resolve

# Pillow's own limit lies below a 200-megapixel phone photo, and it can only be set for the whole process.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)

# Not all that Pillow knows: for EPS it would run Ghostscript on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "QOI", "PSD", "TGA")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")
"""What bytes 8 to 12 of a phone's or a camera's HEIF photo hold."""
_PDF_SCALE = 2  # Pixels a point: 144 dots an inch.
# PDFium may be used by only one thread at a time, even for different files.
_PDF_LOCK = threading.Lock()
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """A picture whose size is known before its pixels are decoded."""

    width: int
    height: int
    decode: Callable[[], Image.Image]


def load_image(source: Any, fetch: Fetch | None = None) -> Image.Image:
    """From a path, URL, data URL, bytes, PIL image or array. Of a file with pages, the first."""
    with named(describe(source) or "The picture"):
        return read_pages(source, fetch)[0].decode()


def read_pages(source: Any, fetch: Fetch | None = None) -> list[Picture]:
    """The pages of a TIFF or PDF file, or the one picture that anything else holds."""
    if not isinstance(source, Image.Image):
        source = _from_array(np.asarray(source)) if hasattr(source, "__array__") else resolve(source, fetch)
    pages, pixels = list[Picture](), 0
    with _damage():
        for page in _file_pages(source) if isinstance(source, File) else [_given(source)]:
            check_pixels(page.width, page.height)
            pages.append(page)
            pixels += page.width * page.height
            if len(pages) > limits.MAX_PAGES or pixels > limits.MAX_DOCUMENT_PIXELS:
                most = f"{limits.MAX_PAGES:,} pages or {limits.MAX_DOCUMENT_PIXELS:,} pixels"
                raise InputError(f"It is over the limit of {most}. Cut it into parts.")
    if not pages:
        raise InputError("It has no page, or only the preview of a raw photo. Develop that first, as rawpy does.")
    return pages


def _given(image: Image.Image) -> Picture:
    check_pixels(*image.size)
    return Picture(*_upright_size(image, _orientation(image)), partial(_shown, image))


def _file_pages(file: File) -> Iterable[Picture]:
    if file.size > limits.MAX_IMAGE_BYTES:
        raise InputError(f"It is over the limit of {limits.MAX_IMAGE_BYTES:,} bytes. Save it smaller.")
    head = file.head(32)
    if head.startswith(b"%PDF-"):
        return _pdf_pages(file)
    if (formats := _formats(head)) == ("HEIF",):
        _check_boxes(file)

    @contextmanager
    def opened() -> Iterator[Image.Image]:
        with _damage(), file.open() as stream:
            yield Image.open(stream, formats=formats)

    def decode() -> Image.Image:
        with opened() as image:
            return _shown(image)

    with opened() as image:
        if image.format != "TIFF":
            check_pixels(*image.size)
            return [Picture(*_upright_size(image, _peek_orientation(image, file)), decode)]
        if not getattr(image, "is_animated", False):
            return list(_tiff_pages(image, opened))
    # Pillow finds a page only by going through all those before it, so these pages share one open file.
    shared = Image.open(io.BytesIO(file.head(file.size)), formats=formats)
    return _tiff_pages(shared, lambda: nullcontext(shared))


def _formats(head: bytes) -> tuple[str, ...]:
    """Those for Pillow to try on a file that begins so."""
    if head[4:8] == b"ftyp" and b"avif" not in head and b"avis" not in head:
        if head[8:12] not in HEIF_BRANDS:
            raise InputError("It is a clip, or in a format that cannot be read. Give a clip as a video.")
        # PyAV decodes a HEIF photo's tiles, but does not say where they go or how the whole is turned.
        _optional("pillow_heif", "pillow-heif", "a HEIC photo").register_heif_opener()
        return ("HEIF",)
    if head.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL ")):
        _optional("pillow_jxl", "pillow-jxl-plugin", "JPEG XL")
        return ("JXL",)
    return _FORMATS


def _check_boxes(file: File) -> None:
    """libheif paints the missing tiles of a photo that is cut short green, and reports nothing."""
    with file.open() as stream:
        start, end = 0, stream.seek(0, io.SEEK_END)
        # A photo has only a few boxes, and a maker may append anything to them.
        for _ in range(16):
            stream.seek(start)
            header = stream.read(16)
            length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
            if header[4:8] == b"mdat" and start + length > end:
                raise EOFError("it is cut short")
            start = min(start + length, end)


def _tiff_pages(listed: Any, opened: Callable[[], AbstractContextManager[Image.Image]]) -> Iterator[Picture]:
    @_damage()
    def decode(index: int, size: tuple[int, int]) -> Image.Image:
        with opened() as image:
            image.seek(index)
            # This copies even at the same size, so the next page cannot overwrite the result.
            return _shown(image).resize(size, Image.Resampling.BICUBIC)

    for index, _ in enumerate(ImageSequence.Iterator(listed)):
        if index > 4 * limits.MAX_PAGES:
            raise InputError("It has far more thumbnails than pages. Save it again.")
        tags = listed.tag_v2
        # These bits mark a thumbnail and a mask.
        if not tags.get(ExifTags.Base.NewSubfileType, 0) & 0b101:
            # A fax has half as many lines to the inch as it has columns.
            across, down = (float(tags.get(tag, 0)) for tag in (ExifTags.Base.XResolution, ExifTags.Base.YResolution))
            is_fax = down < across < 5 * down and tags.get(ExifTags.Base.Orientation, 1) < 5
            size = listed.width, round(listed.height * across / down) if is_fax else listed.height
            yield Picture(*size, partial(decode, index, size))


def _pdf_pages(file: File) -> list[Picture]:
    pdfium = _optional("pypdfium2", "pypdfium2", "a PDF")

    @contextmanager
    def opened() -> Iterator[Any]:
        with _PDF_LOCK, file.open() as stream:
            try:
                with closing(pdfium.PdfDocument(stream)) as document:
                    yield document
            except pdfium.PdfiumError as error:
                raise InputError(f"The PDF is damaged or has a password ({error}). Save it again.") from None

    def decode(index: int) -> Image.Image:
        with opened() as document:
            document.init_forms()
            with closing(document[index].render(_PDF_SCALE)) as bitmap:
                return bitmap.to_pil().convert("RGB")

    with opened() as document:
        sizes = [document.get_page_size(index) for index in range(min(len(document), limits.MAX_PAGES + 1))]
    return [
        Picture(math.ceil(_PDF_SCALE * width), math.ceil(_PDF_SCALE * height), partial(decode, index))
        for index, (width, height) in enumerate(sizes)
    ]


def _optional(module: str, package: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"It is {what}. To read it, run: pip install {package}") from None


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise InputError("It is damaged, or in a format that cannot be read. Save it as JPEG or PNG.") from None
    except Image.DecompressionBombError:
        raise InputError(f"It is over the limit of {limits.MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, struct.error) as error:
        raise InputError(f"The picture is damaged ({error}). Save or download it again.") from None


@_damage()
def _shown(image: Image.Image) -> Image.Image:
    image.load()
    turn = _UPRIGHT.get(_orientation(image))
    shown = _to_rgb(image)
    if turn is not None:
        shown = shown.transpose(turn)
        # Or the result would be turned again if it were passed back in.
        shown.info = {}
    return shown


def _upright_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    # Pillow turns a TIFF itself, and reports its size as turned.
    return (image.height, image.width) if image.format != "TIFF" and orientation in (5, 6, 7, 8) else image.size


def _peek_orientation(image: Image.Image, file: File) -> int:
    if image.format == "PNG":
        # Pillow would decode the whole PNG, in case its metadata follows the pixels. Few have any there.
        with file.open() as stream:
            stream.seek(max(0, file.size - 2**18))
            if not re.search(b"eXIf|Raw profile type exif|tiff:Orientation", stream.read()):
                return _orientation(image, Image.Image.getexif)
    return _orientation(image)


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
