"""Images as people have them, as upright RGB."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tpu_models.media.sources import is_file, name_of, open_file
from weight_mapping.errors import InputError

MAX_PIXELS = 80_000_000
# Pillow knows more formats, some of which it opens by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def read_image(source: Any) -> Image.Image:
    """From a path, bytes, a data URL, a PIL image or an array. An animation gives its first frame."""
    name = name_of(source)
    try:
        if not is_file(source):
            return _rgb(source if isinstance(source, Image.Image) else _from_array(source))
        with open_file(source) as file, Image.open(file, formats=_FORMATS) as image:
            return _rgb(image)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"The image is past the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in one of these formats: {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Decoders raise many kinds, down to SyntaxError.
        raise InputError(f"{name} is a damaged image: {error}.") from None


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"An image must have from 1 to the limit of {MAX_PIXELS:,} pixels, not {width} x {height}."
        )


def _rgb(image: Image.Image) -> Image.Image:
    check_size(*image.size)  # From the header, before anything is decoded.
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = _from_array(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(source: Any) -> Image.Image:
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, -1)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.dtype.kind not in "buif":
        raise InputError(
            "An image is a path, bytes, a data URL, a PIL image or an array [height, width, 1, 3 or 4], not "
            f"{type(source).__name__}{list(array.shape) or ''}."
        )
    check_size(array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        if not 0 <= array.min() <= array.max() <= 255:
            raise InputError("An image's values must be from 0 to 255, or floats from 0 to 1.")
        scale = 255 if array.dtype.kind in "bf" and array.max() <= 1 else 1
        array = np.rint(array * scale).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
