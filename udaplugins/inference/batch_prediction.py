"""Segmenting image and video files into a directory, while reading and writing overlap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from udaplugins import data
from udaplugins.data import DatasetWriter, ImageName, SourceFile, WriteSummary
from udaplugins.inference.object_table import ObjectTableWriter
from udaplugins.inference.predictor import Predictor
from udaplugins.structures import Label, Size
from udaplugins.utils import InputError, create_progress_bar, handle_stop_signals, raise_signal_exit
from udaplugins.viz import downscale_for_overlay, draw_overlay

_MAX_OVERLAPPED_PIXELS = 50_000_000  # A larger image is alone in memory.
_READ_THREAD_COUNT = 4
_MEMORY_HINT = "Lower TEST.WINDOW.MAX_PIXELS and TEST.WINDOW.SIZE with --set, or split the image."


class _Input(NamedTuple):
    name: ImageName
    source: SourceFile
    size: Size
    video: data.VideoInfo | None


@dataclass
class _Job:
    """An image, or a video's frame."""

    input: _Input
    name: ImageName
    pixels: np.ndarray | None = None  # Freed after the forward pass, unless it is a frame
    preview: np.ndarray | None = None  # The overlay's background


def predict_files(
    predictor: Predictor,
    files: Mapping[str, Path],
    directory: Path,
    format_names: Sequence[str] = ("coco-panoptic",),
    overwrite: bool = False,
) -> WriteSummary:
    """Add the named files' predictions to `directory`. One that fails does not stop the others."""
    writers = data.create_writers(directory, predictor.classes, format_names)
    writers["objects"] = ObjectTableWriter(directory, predictor.classes)
    headers = {name: _read_header(predictor, path) for name, path in files.items()}
    sources = {name: SourceFile(path, predictor.changed_settings) for name, path in files.items()}
    origin = {"model": SourceFile(predictor.model_file).digest}
    with (
        handle_stop_signals(raise_signal_exit),
        data.open_dataset_writer(directory, writers, origin, sources.values(), overwrite) as writer,
    ):
        inputs = [_Input(writer.assign_name(k, x), x, *headers[k]) for k, x in sources.items()]
        _FileRunner(predictor, writer).process_inputs(inputs)
    return writer.summary


def _read_header(predictor: Predictor, path: Path) -> tuple[Size, data.VideoInfo | None]:
    """Refuse an ambiguous scale before anything is written. Other errors wait for decoding."""
    try:
        video = data.read_video_info(path) if data.is_video(path) else None
        size = video.size if video else data.read_image_size(path)
    except InputError, MemoryError:
        return (0, 0), None
    predictor.pipeline.options.check_scale(size, str(path))
    return size, video


def _get_overlay_file(name: ImageName, suffix: str = ".jpg") -> str:
    return f"overlays/{name.stem}{suffix}"


def _get_frame_name(video: ImageName, index: int) -> ImageName:
    """The directory has the video's suffix, so that it differs from one of extracted frames."""
    stem = f"{video.stem}_{PurePosixPath(video.name).suffix[1:]}/{index:06d}"
    return ImageName(f"{stem}.jpg", stem)


class _FileRunner:
    def __init__(self, predictor: Predictor, writer: DatasetWriter) -> None:
        self._predictor, self._writer = predictor, writer
        self._record_failure = partial(writer.summary.record_failure, memory_hint=_MEMORY_HINT)
        self._frame_counts: dict[_Input, int] = {}  # Of the videos that were read to their end

    def process_inputs(self, inputs: Sequence[_Input]) -> None:
        total = sum(x.video.frame_count if x.video else 1 for x in inputs)
        pending_write: Future[None] | None = None
        with (
            create_progress_bar(total) as self._bar,
            ThreadPoolExecutor(1) as prefetch_pool,
            ThreadPoolExecutor(_READ_THREAD_COUNT) as read_pool,
            ThreadPoolExecutor(1) as write_pool,
        ):
            batches = self._read_batches(inputs, read_pool)
            prefetch_batch = partial(prefetch_pool.submit, next, batches, None)
            next_batch = prefetch_batch()
            while jobs := next_batch.result():
                is_huge = np.prod(jobs[0].input.size) > _MAX_OVERLAPPED_PIXELS
                next_batch = next_batch if is_huge else prefetch_batch()
                results = self._predict_jobs(jobs)
                if pending_write is not None:
                    pending_write.result()
                pending_write = write_pool.submit(self._write_results, results, len(jobs))
                if is_huge:
                    pending_write.result()
                    next_batch = prefetch_batch()
            if pending_write is not None:
                pending_write.result()
        for video, frame_count in self._frame_counts.items():
            self._write_overlay_video(video, frame_count)

    def _is_finished(self, name: ImageName) -> bool:
        is_finished = self._writer.is_finished(name, _get_overlay_file(name))
        if is_finished:
            self._writer.summary.earlier_count += 1
            self._bar.total -= 1  # Skipped images would distort the rate.
        return is_finished

    def _list_jobs(self, inputs: Sequence[_Input]) -> Iterator[_Job]:
        for item in inputs:
            if not data.is_video(item.source.path):
                yield from [] if self._is_finished(item.name) else [_Job(item, item.name)]
                continue
            with self._record_failure(item.name.name):
                frame_count = 0
                for frame_count, pixels in enumerate(data.read_frames(item.source.path), 1):
                    name = _get_frame_name(item.name, frame_count - 1)
                    yield from [] if self._is_finished(name) else [_Job(item, name, pixels)]
                if not frame_count:
                    raise InputError(f"{item.source.path} has no frames. Replace or remove it.")
                self._frame_counts[item] = frame_count

    def _read_batches(
        self, inputs: Sequence[_Input], pool: ThreadPoolExecutor
    ) -> Iterator[list[_Job]]:
        for size, jobs in groupby(self._list_jobs(inputs), lambda job: job.input.size):
            batch_size = self._predictor.pipeline.get_batch_size(size) if all(size) else 1
            for batch in batched(jobs, batch_size or 1, strict=False):
                yield list(pool.map(self._read_job, batch))

    def _read_job(self, job: _Job) -> _Job:
        with self._record_failure(job.name.name):
            pixels = job.pixels if job.input.video else self._predictor.read(job.input.source.path)
            assert pixels is not None
            job.preview, job.pixels = downscale_for_overlay(pixels), pixels
        return job

    def _predict_jobs(self, jobs: list[_Job]) -> list[tuple[_Job, Callable[[], Label]]]:
        jobs = [job for job in jobs if job.preview is not None]
        results: list[tuple[_Job, Callable[[], Label]]] = []

        def predict_batch(batch: list[_Job]) -> None:
            images = [job.pixels for job in batch if job.pixels is not None]
            results.extend(zip(batch, self._predictor.pipeline.defer_labels(images), strict=True))

        if len(jobs) > 1:
            with suppress(RuntimeError, MemoryError, InputError):  # Each is retried alone.
                predict_batch(jobs)
        for job in jobs[len(results) :]:
            with self._record_failure(job.name.name):
                predict_batch([job])
        for job in jobs:
            job.pixels = job.pixels if job.input.video else None
        return results

    def _write_results(self, results: list[tuple[_Job, Callable[[], Label]]], count: int) -> None:
        for job, build_label in results:
            with self._record_failure(job.name.name):
                label, overlay_file = build_label(), _get_overlay_file(job.name)
                assert job.preview is not None
                self._writer.claim_files([overlay_file])
                overlay = draw_overlay(job.preview, label, self._predictor.classes)
                data.write_image(self._writer.directory / overlay_file, overlay)
                source_name, source = job.input.name, job.input.source
                self._writer.add_image(job.name, label, source, job.pixels, source_name)
        self._bar.update(count)

    def _write_overlay_video(self, item: _Input, frame_count: int) -> None:
        """Encode it from the frames' overlays, so that a stopped run can resume at any frame."""
        directory, video_file = self._writer.directory, _get_overlay_file(item.name, ".mp4")
        names = (_get_frame_name(item.name, index) for index in range(frame_count))
        frames = (data.read_image(directory / _get_overlay_file(name)) for name in names)
        with self._record_failure(item.name.name):
            self._writer.claim_files([video_file])
            if item.video and not (directory / video_file).exists():
                data.write_video(directory / video_file, frames, item.video.frame_rate)
