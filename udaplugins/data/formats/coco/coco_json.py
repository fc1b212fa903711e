"""The parts that COCO's panoptic and instance JSON have in common."""

import json
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.coco.coco_detection import detect_coco_format, find_json_files
from udaplugins.data.formats.coco.coco_image_search import resolve_images
from udaplugins.data.formats.label_format import LabelFormat, create_ambiguous_index_error
from udaplugins.data.formats.text_files import translate_content_errors
from udaplugins.structures import ClassTable, Segment
from udaplugins.utils import InputError, check_pixel_limit

type Entry = dict[str, Any]  # A JSON object

_BLENDER_COPY_SUFFIX = re.compile(r"\.\d{3,}$")


@contextmanager
def open_json(index: Path, expected: str = "COCO JSON") -> Iterator[Any]:
    """Yield the file's content. Errors from parsing it within this context name the file."""
    with translate_content_errors(index, expected):
        yield json.loads(index.read_bytes())


def read_image_records(index: Path) -> list[Record]:
    with open_json(index) as content:
        records = parse_image_records(content, index).values()
        return list({record["file_name"]: record for record in records}.values())


def normalize_id(value: Any) -> str:
    """Convert an id to a string, so that 7, 7.0 and "7" are equal."""
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value).strip()


def parse_flag(value: Any) -> bool:
    """Read 0 or 1 as exporters write them: also as true, "1" or null."""
    text = str(value).strip().lower()
    if text not in ("0", "0.0", "false", "none", "", "1", "1.0", "true"):
        raise InputError(f"a flag is {value!r}. Set it to 0 or 1.")
    return text in ("1", "1.0", "true")


def parse_class_name(category: Entry) -> str:
    if category["name"] is None or not str(category["name"]).strip():
        raise InputError(f"the category {category['id']} has no name. Give it one.")
    return str(category["name"]).strip()


def build_unique_index(pairs: Iterable[tuple[Any, Any]], kind: str) -> dict[Any, Any]:
    indexed = {}
    for key, value in pairs:
        if key in indexed:
            raise InputError(f"the {kind} {key} occurs twice. Make it unique.")
        indexed[key] = value
    return indexed


def parse_score(entry: Entry) -> float:
    return 1.0 if entry.get("score") in (None, "") else float(entry["score"])


def parse_file_name(entry: Entry) -> str:
    if not isinstance(name := entry["file_name"], str) or not name.strip():
        raise InputError(f"a `file_name` is {json.dumps(name)}. Fill it in.")
    return name


def is_datumaro_export(content: Entry) -> bool:
    """Datumaro, which also writes CVAT's exports, lists one empty license."""
    return content.get("licenses") == [{"name": "", "id": 0, "url": ""}]


def parse_categories(content: Entry) -> dict[str, Entry]:
    """Return the categories by id, in numerical order, each with its class's `name`.

    BlenderProc repeats an id under the names of Blender's objects, such as `bolt.001`.
    """
    groups = defaultdict(list)
    for entry in sorted(content["categories"], key=lambda category: float(category["id"])):
        groups[normalize_id(entry["id"])].append(entry)
    names = {key: sorted(set(map(parse_class_name, group))) for key, group in groups.items()}
    stems = {key: [_BLENDER_COPY_SUFFIX.sub("", x) for x in group] for key, group in names.items()}
    stem_counts = Counter(group[0] for group in stems.values())
    categories = {}
    for key, (entry, *_) in groups.items():
        if len(set(stems[key])) > 1 and entry.get("supercategory") != "coco_annotations":
            raise InputError(
                f"the category id {key} occurs twice, as {' and '.join(names[key][:2])}. "
                "Make it unique."
            )
        has_own_stem = len(names[key]) > 1 and stem_counts[stems[key][0]] == 1
        categories[key] = entry | {"name": (stems if has_own_stem else names)[key][0]}
    return categories


def get_class_id[T](entry: Entry, class_ids: Mapping[str, T], image: str) -> T:
    """Return the class id of an annotation or segment. `class_ids` is by category id."""
    if (category_id := normalize_id(entry["category_id"])) not in class_ids:
        raise InputError(f"{image} uses the category id {category_id}. Add it to `categories`.")
    return class_ids[category_id]


def parse_image_records(
    content: Entry, index: Path, own_directories: Collection[str] = ()
) -> dict[str, Record]:
    """Return a record for each image id, with its file found near the JSON."""
    images: dict[str, Entry] = {}
    for image in content["images"]:
        image_id, name = normalize_id(image["id"]), parse_file_name(image)
        if images.setdefault(image_id, image)["file_name"] != name:
            raise InputError(f"the image id {image_id} occurs twice. Make it unique.")
    names = dict.fromkeys(image["file_name"] for image in images.values())
    files, records = resolve_images(index, names, own_directories), {}
    for image_id, image in images.items():
        name, path = files[image["file_name"]]
        size = {side: int(float(image[side])) for side in ("height", "width") if image.get(side)}
        check_pixel_limit(size.get("width", 0), size.get("height", 0), name)
        records[image_id] = {"name": name, "file_name": path, "coco_image_id": image_id, **size}
    return records


def group_annotations(
    annotations: Iterable[Entry], records: Mapping[str, Record]
) -> dict[str, list[Entry]]:
    """Return the annotations by image id, with one id for each file.

    Label Studio lists an image once for each time that it was labeled.
    """
    groups: dict[str, list[Entry]] = {image_id: [] for image_id in records}
    for entry in annotations:
        if (image_id := normalize_id(entry["image_id"])) not in groups:
            raise InputError(f"an annotation has the image id {image_id}. Add it to `images`.")
        groups[image_id].append(entry)
    kept_ids: dict[str, str] = {}
    for image_id, record in records.items():
        if (other_id := kept_ids.setdefault(record["file_name"], image_id)) == image_id:
            continue
        own, other = ({_serialize_label(x) for x in groups[i]} for i in (image_id, other_id))
        if not (own <= other or own >= other):
            raise InputError(
                f"{record['name']} has different labels under the image ids {other_id} and "
                f"{image_id}. Keep one of them."
            )
        kept_ids[record["file_name"]] = image_id if own > other else other_id
    return {image_id: groups[image_id] for image_id in kept_ids.values()}


def _serialize_label(entry: Entry) -> str:
    keys = "category_id", "segmentation", "bbox", "file_name", "segments_info"
    return json.dumps([entry.get(key) for key in keys], sort_keys=True)


def format_categories(classes: ClassTable, first_id: int) -> list[Entry]:
    return [
        {"id": i, "name": x.name, "isthing": int(x.is_thing), "color": list(x.color)}
        for i, x in enumerate(classes, first_id)
    ]


def format_segment(segment: Segment, classes: ClassTable, first_id: int) -> Entry:
    entry = {"category_id": int(segment.class_id) + first_id, "iscrowd": int(segment.is_crowd)}
    return entry | {"score": float(segment.score)} if classes[segment.class_id].is_thing else entry


@dataclass(frozen=True)
class CocoDataset(LabeledDataset):
    """Results files refer to its category ids, and to its records' `coco_image_id`."""

    class_ids: Mapping[str, int | None]  # By category id. None is void.


class CocoFormat(LabelFormat):
    """A COCO JSON file, or a directory with one such file."""

    @abstractmethod
    def parse_index(self, name: str, index: Path, content: Entry) -> LabeledDataset: ...

    def matches(self, path: Path) -> bool:
        indices = find_json_files(path)
        return bool(indices) and detect_coco_format(indices[0]) == self.name

    def read(self, path: Path) -> LabeledDataset:
        indices = [path] if path.is_file() else find_json_files(path, self.name)
        if not indices:
            raise InputError(f"{path} has no JSON file in {self.name}. Give the path of one.")
        if len(indices) > 1:
            raise create_ambiguous_index_error(path, indices)
        with open_json(indices[0]) as content:
            return self.parse_index(str(path), indices[0], content)
