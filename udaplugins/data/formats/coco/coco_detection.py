"""Finding the COCO JSON files of a directory, by their content and without parsing them."""

import json
import re
from functools import lru_cache
from pathlib import Path

INSTANCES, PANOPTIC = "coco-instances", "coco-panoptic"
# A directory with more JSON files has one for each image, as LabelMe writes them.
_MAX_JSON_FILES = 100
_IMAGES_START = re.compile(r'"images"\s*:\s*\[\s*\{')
_ANNOTATIONS_START = re.compile(r'"annotations"\s*:\s*\[\s*(?=\{)')


def list_json_files(directory: Path) -> list[Path]:
    """Return the visible JSON files of `directory`, or none if there are too many for an index."""
    files = []
    for file in directory.glob("[!.]*.json", case_sensitive=False):
        files.append(file)
        if len(files) > _MAX_JSON_FILES:
            return []
    return sorted(files)


def find_json_files(path: Path, format_name: str = "") -> list[Path]:
    """Return the COCO JSON files of a dataset's directory, or `path` if it is one."""
    if format_name != INSTANCES and (path / "panoptic.json").is_file():
        return [path / "panoptic.json"]
    if path.is_file():
        files = [path] if path.suffix.lower() == ".json" else []
    else:
        directories = [path, *path.glob("annotations/", case_sensitive=False)]
        files = [file for directory in directories for file in list_json_files(directory)]
    names = [format_name] if format_name else [INSTANCES, PANOPTIC]
    return [file for file in files if detect_coco_format(file) in names]


def detect_coco_format(index: Path) -> str | None:
    """Return the name of the file's COCO format, even if it is truncated."""
    try:
        status = index.stat()
        format_name = _detect_from_content(index, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError:  # It may be the index, so `read` must report it.
        return None if index.is_dir() else INSTANCES
    return format_name or {"panoptic.json": PANOPTIC, "instances.json": INSTANCES}.get(index.name)


@lru_cache(maxsize=4 * _MAX_JSON_FILES)
def _detect_from_content(index: Path, *version: int) -> str | None:
    """Parse only the first annotation, since a file can have hundreds of megabytes."""
    encoded = index.read_bytes()
    text = encoded.decode(json.detect_encoding(encoded), errors="replace")
    for match in _ANNOTATIONS_START.finditer(text):
        try:
            annotation = json.JSONDecoder().raw_decode(text, match.end())[0]
        except ValueError, RecursionError:
            return PANOPTIC if '"segments_info"' in text else INSTANCES
        if "caption" in annotation and "category_id" not in annotation:
            return None
        if "image_id" in annotation or "category_id" in annotation:
            is_panoptic = "segments_info" in annotation or "file_name" in annotation
            return PANOPTIC if is_panoptic and "category_id" not in annotation else INSTANCES
    if _IMAGES_START.search(text) and '"file_name"' in text:
        return PANOPTIC if '"isthing"' in text and "instances" not in index.name else INSTANCES
    return None
