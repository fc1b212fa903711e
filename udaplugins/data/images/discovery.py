"""Finding the images below a directory, and accounting for everything that is left out."""

import os
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from udaplugins.data.images.derived_images import find_derived_images
from udaplugins.utils import JOURNAL_NAME, InputError, format_truncated_list, read_journal

# The reasons in `Dataset.skipped`
UNREADABLE = "dead links or unreadable directories"
VIDEOS = "videos"
_UNSUPPORTED = "files in unsupported image formats"
DERIVED = "label maps or previews"
_OUTPUTS = "labels or outputs of earlier commands"

_IMAGES = "images"
_SUFFIXES = {
    _IMAGES: "jpg jpeg jpe jfif mpo png apng tif tiff btf webp bmp gif avif heic heif hif jp2 j2k "
    "jpf jpx ppm pgm pbm pnm tga pcx qoi",
    VIDEOS: "mp4 m4v mov avi mkv webm mpg mpeg mts m2ts wmv flv 3gp ogv",
    _UNSUPPORTED: "jxl jxr exr hdr pfm psd xcf ico dds sgi ras svg eps pdf raw dng cr2 cr3 nef arw "
    "orf raf rw2 dcm nii nrrd mrc fits fit czi nd2 lif lsm oib vsi svs ndpi scn mrxs qptiff ecw",
}
_KIND_BY_SUFFIX = {x: kind for kind, suffixes in _SUFFIXES.items() for x in suffixes.split()}
IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in _SUFFIXES[_IMAGES].split())
VIDEO_SUFFIXES = tuple(f".{suffix}" for suffix in _SUFFIXES[VIDEOS].split())
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_RUN_FILES = {"metrics.json", "last_checkpoint", "model_final.pth", "report.html"}
_MARKER_NAMES = {JOURNAL_NAME, "panoptic.json", "config.yaml", *_RUN_FILES}


@dataclass
class _Listing:
    """Paths relative to the listed directory, in POSIX form."""

    names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By kind
    # The files that identify an output directory, by that directory's path with a final slash
    markers: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


def _scan_directory(root: Path) -> _Listing:
    """List `root` at any depth, without hidden files. Only a symbolic link costs a `stat` call."""
    listing, visited = _Listing(), set(map(str, root.resolve().parents))
    pending = deque([("", os.path.realpath(root))])
    while pending:
        prefix, real_path = pending.popleft()
        if real_path in visited:  # Links can form a cycle.
            continue
        visited.add(real_path)
        try:
            for entry in _add_files(real_path, prefix, listing):
                # Links come last, so that a directory is listed under its own name.
                if entry.is_symlink():
                    pending.append((f"{prefix}{entry.name}/", os.path.realpath(entry)))
                else:
                    pending.appendleft((f"{prefix}{entry.name}/", entry.path))
        except OSError:
            listing.names[UNREADABLE].append(prefix or "./")
    for names in listing.names.values():
        names.sort(key=lambda name: name.replace("/", "\0"))  # The order of `Path`s
    return listing


def _add_files(directory: str, prefix: str, listing: _Listing) -> list[os.DirEntry[str]]:
    """Add the files in `directory` to `listing`, and return its subdirectories."""
    subdirectories = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if (name := entry.name) in _MARKER_NAMES:
                listing.markers[prefix].add(name)
            if name[0] == "." or name in _SYSTEM_NAMES:
                continue
            stem, _, suffix = name.rpartition(".")
            kind = _KIND_BY_SUFFIX.get(suffix.lower()) if stem else None
            if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                if kind or not (stem and suffix.isalpha()):  # It may have been a directory.
                    listing.names[UNREADABLE].append(prefix + name)
            elif entry.is_dir():
                subdirectories.append(entry)
            elif kind and entry.is_file():
                listing.names[kind].append(prefix + name)
    return sorted(subdirectories, key=lambda entry: entry.name)


def create_unreadable_error(directory: str | Path, names: Collection[str]) -> InputError:
    return InputError(
        f"{directory} has {len(names)} {UNREADABLE}, which may hide images: "
        f"{format_truncated_list(names)}. Repair or remove them."
    )


def describe_skipped(skipped: Mapping[str, Collection[str]]) -> str:
    return "; ".join(f"{len(x)} {k} ({format_truncated_list(x)})" for k, x in skipped.items())


def list_images(directory: Path) -> list[Path]:
    """Return all image files at any depth below `directory`, label maps included, sorted."""
    if not directory.is_dir():
        return []
    names = _scan_directory(directory).names
    if names[UNREADABLE]:
        raise create_unreadable_error(directory, names[UNREADABLE])
    return [directory / name for name in names[_IMAGES]]


def _list_journal_files(root: Path, prefix: str, key: str) -> Iterator[str]:
    return (prefix + name for entry in read_journal(root / prefix) for name in entry.get(key, ()))


def _find_outputs(root: Path, listing: _Listing) -> set[str]:
    """Return the files that `predict`, `convert`, `train` and `check` wrote below `root`."""
    outputs: set[str] = set()
    output_directories = set()
    for prefix, markers in listing.markers.items():
        if JOURNAL_NAME in markers:
            outputs.update(*(_list_journal_files(root, prefix, x) for x in ("files", "images")))
        # These directories hold outputs even where no journal lists their files.
        if JOURNAL_NAME in markers or "panoptic.json" in markers:
            output_directories |= {f"{prefix}panoptic", f"{prefix}overlays"}
        if "config.yaml" in markers and markers & _RUN_FILES:
            output_directories.add(f"{prefix}inference")
            outputs.add(f"{prefix}check.png")
    images = listing.names[_IMAGES]
    # `check` writes only its contact sheet.
    for sheet in (x for x in images if x.endswith("/check.png") and len(images) > 1):
        if len(_scan_directory((root / sheet).parent).names[_IMAGES]) == 1:
            outputs.add(sheet)
    for name in (*images, *listing.names[VIDEOS]) if output_directories else ():
        if not output_directories.isdisjoint(accumulate(name.split("/"), "{}/{}".format)):
            outputs.add(name)
    return outputs


def find_photos(directory: Path, is_labeled: bool) -> tuple[list[str], dict[str, list[str]]]:
    """Return the images to segment, and the other files by reason, as relative POSIX paths."""
    listing = _scan_directory(directory)
    names, outputs = listing.names, _find_outputs(directory, listing)
    derived = find_derived_images([x for x in names[_IMAGES] if x not in outputs], is_labeled)
    if all(name in outputs or name in derived for name in names[_IMAGES]):
        outputs.difference_update(_list_journal_files(directory, "", "images"))
    skipped = {
        DERIVED: [x for x in names[_IMAGES] if x in derived],
        _OUTPUTS: [x for x in names[_IMAGES] + names[VIDEOS] if x in outputs],
        VIDEOS: [x for x in names[VIDEOS] if x not in outputs],
        _UNSUPPORTED: names[_UNSUPPORTED],
        UNREADABLE: names[UNREADABLE],
    }
    return [x for x in names[_IMAGES] if x not in outputs and x not in derived], skipped
