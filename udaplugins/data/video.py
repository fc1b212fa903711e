"""Reading a video's frames, and encoding frames as a video."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from udaplugins.data.images import VIDEO_SUFFIXES
from udaplugins.utils import InputError, check_pixel_limit, write_atomically

# FFmpeg detects formats by content, and would follow a playlist to other files or hosts.
_DEMUXERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,ogg"}
_DEFAULT_FRAME_RATE = Fraction(25)


class VideoInfo(NamedTuple):
    size: tuple[int, int]  # (height, width) as stored, before any rotation
    frame_rate: Fraction
    frame_count: int  # An estimate, or 0


def is_video(path: str | Path) -> bool:
    return str(path).lower().endswith(VIDEO_SUFFIXES)


@contextmanager
def _open_stream(path: Path) -> Iterator[Any]:
    import av

    try:
        with path.open("rb") as file, av.open(file, container_options=_DEMUXERS) as container:
            if not isinstance(stream := container.streams.best("video"), av.VideoStream):
                raise InputError(f"{path} has no video stream. Give a video or an image.")
            check_pixel_limit(stream.cctx.width, stream.cctx.height, path)
            yield stream
    except MemoryError:
        raise
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}.") from error


def read_video_info(path: Path) -> VideoInfo:
    with _open_stream(path) as stream:
        rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE
        frame_count = stream.frames or round((stream.container.duration or 0) * rate / 10**6)
        return VideoInfo((stream.cctx.height, stream.cctx.width), Fraction(rate), frame_count)


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield upright (H, W, 3) uint8 RGB frames."""
    with _open_stream(path) as stream:
        for frame in stream.container.decode(stream):
            pixels = frame.to_ndarray(format="rgb24")
            yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def write_video(path: Path, frames: Iterable[np.ndarray], frame_rate: Fraction) -> None:
    """Write RGB frames as H.264 in MP4, which browsers play. Odd sides gain a pixel."""
    import av

    with write_atomically(path) as temporary_path, av.open(temporary_path, "w", "mp4") as container:
        stream: Any = container.add_stream("libx264", frame_rate.limit_denominator(1001))
        stream.cctx.options = {"preset": "veryfast"}
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.cctx.height, stream.cctx.width = (
                    side + side % 2 for side in pixels.shape[:2]
                )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
