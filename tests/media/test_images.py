import base64
import io
import struct
import zlib

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from tpu_models.media.images import read_image
from weight_mapping.errors import InputError

# Four flat quarters, which lossy formats keep.
PIXELS = (
    np.array([[(250, 10, 10), (10, 250, 10)], [(10, 10, 250), (90, 90, 90)]], np.uint8)
    .repeat(32, 0)
    .repeat(48, 1)
)
IMAGE = Image.fromarray(PIXELS)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_every_way_to_give_an_image_gives_its_pixels(tmp_path):
    data, path = encoded(IMAGE), tmp_path / "my phöto.jpg"
    path.write_bytes(data)
    urls = [base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")]
    arrays = [PIXELS, PIXELS.transpose(2, 0, 1), PIXELS / 255, PIXELS.astype(np.float32), PIXELS.tolist()]
    files = [path, str(path), path.as_uri(), data, bytearray(data), *[io.BytesIO(data)] * 2]
    for source in (
        IMAGE,
        jnp.asarray(PIXELS),
        *arrays,
        *files,
        *(f"data:image/png;base64,{u.decode()}" for u in urls),
    ):
        np.testing.assert_array_equal(read_image(source), PIXELS)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("RGB", "JPEG"),
        ("RGB", "WEBP"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGB", "BMP"),
    ],
)
def test_formats_and_colour_modes(mode, format):
    image = IMAGE.quantize(4) if mode == "P" else IMAGE.convert(mode)
    centres = np.s_[16::32, 24::48]
    np.testing.assert_allclose(
        np.asarray(read_image(encoded(image, format)), int)[centres], PIXELS[centres], atol=6
    )


def test_grey_of_8_and_16_bits():
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for source in (
        ramp,
        ramp[..., None],
        encoded(Image.fromarray(ramp)),
        encoded(Image.fromarray(ramp * np.uint16(257))),
    ):
        np.testing.assert_array_equal(read_image(source), np.stack([ramp] * 3, axis=-1))


def test_what_is_transparent_shows_white():
    rgba = np.array([[(0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 51)]], np.uint8).repeat(2, axis=0)
    for source in (rgba, encoded(Image.fromarray(rgba)), encoded(Image.fromarray(rgba).convert("LA"))):
        assert np.asarray(read_image(source))[0, :, 0].tolist() == [255, 0, 204]
    palette = IMAGE.quantize(4)
    assert read_image(encoded(palette, transparency=palette.getpixel((0, 0)))).getpixel((0, 0)) == (
        255,
        255,
        255,
    )


@pytest.mark.parametrize(
    ("orientation", "stored"), [(3, np.rot90(PIXELS, 2)), (6, np.rot90(PIXELS)), (2, PIXELS[:, ::-1])]
)
def test_exif_turns_an_image_upright(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(stored), "JPEG", exif=exif, quality=100, subsampling=0)
    for source in (data, Image.open(io.BytesIO(data))):
        np.testing.assert_allclose(np.asarray(read_image(source), int), PIXELS, atol=3)


def claiming(side):
    """A PNG whose header gives this size."""
    data, header = encoded(IMAGE), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(IMAGE)[:120], "damaged image"),
        (encoded(IMAGE, "JPEG")[:-90], "damaged image"),
        (claiming(9000), "limit of 80,000,000 pixels"),
        (claiming(60000), "limit of 80,000,000 pixels"),
        ("absent.png", "'absent.png' is not a file"),
        (".", "is not a file"),
        ("x" * 5000, "Cannot read|is not a file"),
        ("http://example.invalid/a.png", "none is fetched"),
        ("data:image/png;base64,@@", "base64 is damaged"),
        ("data:image/png", "has the form"),
        (io.StringIO("a"), "open for reading bytes"),
        (None, "not NoneType"),
        (np.zeros((5, 5, 7)), r"not ndarray\[5, 5, 7\]"),
        (np.zeros((0, 5, 3)), "from 1 to"),
        (np.full((5, 5, 3), -1.0), "from 0 to 255"),
        (np.full((5, 5, 3), np.nan), "from 0 to 255"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        read_image(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_damage_anywhere_gives_an_image_or_a_clear_error(format):
    rng, data, refused = np.random.default_rng(0), encoded(IMAGE, format), 0
    for _ in range(60):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        try:
            assert read_image(damaged.tobytes()).mode == "RGB"
        except InputError:
            refused += 1
    assert refused
