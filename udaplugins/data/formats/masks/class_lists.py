"""The files that name a mask's values: `classes.json`, and those of Roboflow, CVAT and LabelMe."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ImageColor

from udaplugins.data.formats.class_table_builder import BACKGROUND, VOID_NAME, is_background_name
from udaplugins.data.formats.coco.coco_json import parse_flag
from udaplugins.data.formats.masks.mask_layouts import find_entries
from udaplugins.data.formats.text_files import read_lines, translate_content_errors
from udaplugins.structures import Category, ClassTable, parse_color
from udaplugins.utils import InputError, check_choice

VOC_VOID_COLOR = (224, 224, 192)
_LABELMAP_LINE = re.compile(r"(.+?)\s*:\s*(?:(\d+)\s*,\s*(\d+)\s*,\s*(\d+))?\s*(?::[^:]*){0,2}")
_ID_COLUMNS = ("pixel value", "pixel_value", "id", "value", "index")
_NAME_COLUMNS = ("class", "name", "class name", "class_name", "label")


class ClassEntry(NamedTuple):
    value: int
    name: str
    color: tuple[int, ...] | None = None
    is_thing: bool | None = None


@dataclass(frozen=True)
class ClassList:
    """A class's id is its index in `entries`, which are sorted by value."""

    origin: str  # For messages
    entries: Sequence[ClassEntry]
    void: Sequence[int] | None = None  # Only if the file states it
    encoding: str = ""  # "ids" or "colors", if the file states it

    def __post_init__(self) -> None:
        if not self.entries:
            raise InputError("it lists no classes. Add them.")
        if len({entry.value for entry in self.entries}) < len(self.entries):
            raise InputError("two classes have the same id. Give each its own.")
        if unnamed := [entry.value for entry in self.entries if not entry.name]:
            raise InputError(f"the class {unnamed[0]} has no name. Give it one.")
        if any(not 0 <= x <= 255 for entry in self.entries for x in entry.color or ()):
            raise InputError("a color is outside 0 to 255. Correct it.")
        _ = self.classes  # Checks the names, while an error can still name the file

    @cached_property
    def classes(self) -> ClassTable:
        return ClassTable(
            tuple(
                Category(entry.name, parse_color(entry.color, class_id), bool(entry.is_thing))
                for class_id, entry in enumerate(self.entries)
            )
        )

    def with_foreground_things(self) -> ClassList:
        entries = [x._replace(is_thing=not is_background_name(x.name)) for x in self.entries]
        return replace(self, entries=entries)


def find_class_list(*directories: Path) -> Path | None:
    """Return the class list in the first of `directories` that has one."""
    for directory in directories:
        if files := {path.name.lower(): path for path in find_entries(directory, _PARSERS)}:
            return next(files[name] for name in _PARSERS if name in files)
    return None


def read_class_list(path: Path) -> ClassList:
    lines = list(filter(None, read_lines(path)))
    with translate_content_errors(path, "a list of classes"):
        return _PARSERS[path.name.lower()](lines, str(path))


def _parse_json(lines: list[str], origin: str) -> ClassList:
    content = json.loads("\n".join(lines))
    options = (
        content if isinstance(content, dict) and "classes" in content else {"classes": content}
    )
    items = options["classes"]
    if isinstance(items, dict):  # {"0": "road"} or {"road": 0}
        pairs = ((x, key) if isinstance(x, int) else (key, x) for key, x in items.items())
        items = [{"id": value, "name": name} for value, name in pairs]
    if all(isinstance(item, str) for item in items):
        entries = _number_names(items)
    else:
        entries = sorted(map(_parse_json_entry, items), key=lambda entry: entry.value)
    void = options.get("void")
    if void is not None:
        void = [_parse_integer(x) for x in (void if isinstance(void, list) else [void])]
    if encoding := options.get("encoding", ""):
        check_choice("`encoding`", encoding, ("ids", "colors"))
    return ClassList(origin, entries, void, encoding)


def _parse_json_entry(item: dict[str, Any]) -> ClassEntry:
    name, color = item["name"], item.get("color", item.get("colour"))
    if isinstance(name, dict | list):
        raise InputError(f"the class {item['id']} has the name {name}. Make it a string.")
    if isinstance(color, str) and color:
        color = ImageColor.getrgb(color)
    color = tuple(map(int, color[:3])) if color and len(color) >= 3 else None
    is_thing = parse_flag(item["isthing"]) if "isthing" in item else None
    name = "" if name is None else str(name).strip()
    return ClassEntry(_parse_integer(item["id"]), name, color, is_thing)


def _parse_integer(value: Any) -> int:
    if not float(value).is_integer():
        raise InputError(f"the id {value} is not an integer. Correct it.")
    return int(float(value))


def _parse_csv(lines: list[str], origin: str) -> ClassList:
    """Read the rows below a header, as in Roboflow's `Pixel Value, Class`, or `name,r,g,b`."""
    if max(map(len, lines), default=0) > csv.field_size_limit():
        raise ValueError("a line is too long")
    for delimiter in ",;\t|":
        reader = csv.reader((f"{x}\n" for x in lines), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        for row in rows:
            header = [cell.lower() for cell in row]
            has_colors = {"r", "g", "b"} <= set(header)
            id_column, name_column = (
                next((name for name in names if name in header), None)
                for names in (_ID_COLUMNS, _NAME_COLUMNS)
            )
            if name_column and (id_column or has_colors):
                items = [_to_csv_item(header, x) for x in rows if any(x) and x != row]
                entries = [
                    ClassEntry(
                        _parse_integer(item[id_column]) if id_column else index,
                        item[name_column],
                        tuple(int(item[x]) for x in "rgb") if has_colors else None,
                    )
                    for index, item in enumerate(items)
                ]
                return ClassList(origin, sorted(entries, key=lambda entry: entry.value))
    raise InputError("it has no header. Start it with the line `Pixel Value, Class`.")


def _to_csv_item(header: list[str], row: list[str]) -> dict[str, str]:
    if any(row[len(header) :]) or len(row) < sum(map(bool, header)):
        raise InputError(f"the row {row} does not have the columns {header}. Correct it.")
    return dict(zip(header, row, strict=False))


def _parse_labelmap(lines: list[str], origin: str) -> ClassList:
    """Read CVAT's `name:r,g,b:parts:actions`. A class's id is its line's index."""
    entries: list[ClassEntry] = []
    for line in (x for x in lines if x[0] != "#"):
        match = _LABELMAP_LINE.fullmatch(line)
        if not match or (":" in match[1] and not match[2]):
            raise InputError(f"the line {line!r} is not `name:r,g,b::`. Correct it.")
        color = tuple(map(int, match.groups()[1:])) if match[2] else None
        entries.append(ClassEntry(0, match[1], color))
    if entries and not any(is_background_name(x.name) or x.color == (0, 0, 0) for x in entries):
        entries.insert(0, ClassEntry(0, BACKGROUND.name, (0, 0, 0)))
    entries = [entry._replace(value=value) for value, entry in enumerate(entries)]
    # Datumaro lists VOC's void as a class.
    return ClassList(origin, [x for x in entries if x[1:3] != ("ignored", VOC_VOID_COLOR)])


def _parse_names(lines: list[str], origin: str) -> ClassList:
    return ClassList(origin, _number_names(lines))


def _number_names(names: Sequence[str]) -> list[ClassEntry]:
    names = [name.strip() for name in names if name != VOID_NAME]
    if names and not is_background_name(names[0]):
        raise InputError(
            f"the first class, {names[0]!r}, may have the id 0 or 1. Start with `background`, or "
            'give the ids in a classes.json, as in {"classes": [{"id": 0, "name": "road"}]}.'
        )
    return [ClassEntry(i, name if i else BACKGROUND.name) for i, name in enumerate(names)]


# In the order of precedence
_PARSERS: dict[str, Callable[[list[str], str], ClassList]] = {
    "classes.json": _parse_json,
    **dict.fromkeys(("_classes.csv", "classes.csv", "class_dict.csv"), _parse_csv),
    "labelmap.txt": _parse_labelmap,
    "class_names.txt": _parse_names,
}
