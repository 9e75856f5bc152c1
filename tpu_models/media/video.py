"""Video as frames or as a file. Frames come one at a time, so that only their resized forms pile up."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from tpu_models.media.images import check_size, read_image
from tpu_models.media.sources import is_file, name_of, open_file
from weight_mapping.errors import InputError

# FFmpeg also reads playlists, which would make it open other files and URLs.
_ONLY_CONTAINERS = {"format_whitelist": "mov,matroska,avi,gif,mpeg,mpegts,ogg", "protocol_whitelist": "none"}


class Video(NamedTuple):
    length: int
    rate: float | None
    """Frames per second, if known."""
    frames: Callable[[list[int]], Iterator[Image.Image]]
    """Those with these rising indices."""


@contextmanager
def open_video(source: Any) -> Iterator[Video]:
    """From a file, from frames, or from frames paired with metadata such as `{"fps": 2}`."""
    if is_file(source):
        with open_file(source) as file:
            yield _decoded(file, name_of(source))
        return
    paired = isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Mapping)
    frames, rate = (source[0], _rate(source[1])) if paired else (source, None)
    if not (isinstance(frames, list | tuple) or getattr(frames, "ndim", None) in (3, 4)) or not len(frames):
        raise InputError("A video is a file, a list of images or an array [frames, height, width, 3].")
    yield Video(len(frames), rate, lambda indices: (read_image(frames[index]) for index in indices))


def _rate(metadata: Mapping[str, Any]) -> float | None:
    """Frames that were picked from a longer video come more slowly than its own."""
    rate: Any = metadata.get("fps")
    picked = metadata.get("frames_indices")
    total = metadata.get("total_num_frames")
    if rate is None:
        return None
    if isinstance(rate, Real) and isinstance(total, Real) and picked is not None and total:
        rate = np.size(picked) / total * rate
    if not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
        raise InputError(f"A video's `fps` must be a positive number, not {rate!r:.80}.")
    return float(rate)


def _decoded(file: IO[bytes], name: str) -> Video:
    try:
        import av
    except ImportError:
        raise InputError("A video file needs PyAV: pip install av. Frames do not.") from None

    @contextmanager
    def stream() -> Iterator[Any]:
        try:
            file.seek(0)
            with av.open(file, "r", options=_ONLY_CONTAINERS, metadata_errors="ignore") as container:
                if not container.streams.video:
                    raise InputError(f"{name} has no video stream.")
                yield container.streams.video[0]
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                f"{name} is damaged, or not a video in a usual container: {error.strerror}."
            ) from None

    def frames(indices: list[int]) -> Iterator[Image.Image]:
        wanted = set(indices)
        with stream() as video:
            for index, frame in zip(range(indices[-1] + 1), video.container.decode(video), strict=False):
                check_size(frame.width, frame.height)
                if index in wanted:  # Phones store a frame on its side, with the angle beside it.
                    yield frame.to_image().rotate(frame.rotation, expand=True)

    with stream() as video:
        if video.codec_context is not None and video.width:
            check_size(video.width, video.height)
        # Many containers state no length.
        length = sum(packet.size > 0 and not packet.is_discard for packet in video.container.demux(video))
        rate = video.average_rate or video.guessed_rate
    if not length:
        raise InputError(f"{name} has no frames.")
    return Video(length, float(rate) if rate else None, frames)
