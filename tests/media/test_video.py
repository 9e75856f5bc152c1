import io
import sys

import numpy as np
import pytest

from tpu_models.models.qwen2_5_vl.processor import PatchProcessor
from tpu_models.models.qwen2_5_vl.vision import TowerConfig
from weight_mapping.errors import InputError

av = pytest.importorskip("av")


def read(source, **options):
    processor = PatchProcessor(TowerConfig.read({}), {"image": 1, "video": 2}, None)
    return processor.read("video", source, {"min_pixels": 1} | options, max_tokens=10_000)


def film(count, rate, format="mp4", codec="mpeg4", rotation=0):
    """84 x 56. Frame n has the brightness 4n, beside a white left edge."""
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, width=84, height=56, bit_rate=10**6)
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(count):
            pixels = np.full((56, 84, 3), 4 * index, np.uint8)
            pixels[:, :16] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


def numbers(item):
    return np.rint(np.concatenate(item.pieces)[:, 28, 60].mean(axis=-1) / 4).tolist()


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4")])
def test_a_file_is_sampled_at_two_frames_a_second(format, codec, tmp_path):
    (path := tmp_path / "film").write_bytes(film(40, 10, format, codec))
    item = read(path)
    assert (item.grid, item.seconds) == ((4, 2, 3), 1.0)
    np.testing.assert_allclose(numbers(item), range(0, 40, 5), atol=1)


def test_settings_choose_other_frames_and_time_follows():
    data = film(40, 10)
    assert [(item.grid[0], item.seconds) for item in (read(data, fps=1), read(data, num_frames=20))] == [
        (2, 2),
        (10, 0.4),
    ]
    assert read(film(1, 10)).grid[0] == 1


def test_a_file_stored_on_its_side_is_turned():
    item = read(film(4, 2, rotation=-90))
    assert item.grid == (2, 3, 2)
    assert item.pieces[0][0, :8].min() > 230  # Clockwise, the left edge becomes the top.


def test_frames_are_all_kept_at_the_rate_that_their_metadata_gives():
    frames = np.arange(0, 20, 4, dtype=np.uint8)[:, None, None, None] * np.ones((56, 84, 3), np.uint8)
    assert (numbers(read(frames)), read(frames).seconds, read(frames, fps=4).seconds) == (
        [0, 1, 2, 3, 4, 4],
        1,
        0.5,
    )
    assert (
        read((frames, {"fps": 30, "total_num_frames": 300, "frames_indices": [0, 60, 120, 180, 240]})).seconds
        == 4
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"junk" * 99, "damaged, or not a video"),
        (b"", "damaged, or not a video"),
        ([], "A video is a file"),
        (3, "A video is a file"),
        ([b"junk"], "not an image"),
        ((np.zeros((2, 9, 9, 3)), {"fps": 0}), "`fps` must be a positive number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_refused_with_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_a_truncated_file_is_refused():
    with pytest.raises(InputError, match="damaged"):
        read(film(40, 10)[:2000])


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(film(4, 2))
    with pytest.raises(InputError, match="not a video"):
        read(b"ffconcat version 1.0\nfile other.mp4\n")


def test_without_the_extra_a_file_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="pip install av"):
        read(b"")
