"""Building a class table from the names in a dataset's label files."""

from typing import Any

from udaplugins.structures import Category, ClassTable, normalize_name, parse_color
from udaplugins.utils import InputError, check_class_limit

BACKGROUND = Category("background", (90, 90, 90), is_thing=False)  # Class 0
VOID_NAME = "__ignore__"  # LabelMe's


def is_background_name(name: str) -> bool:
    return normalize_name(name) in ("background", "_background_", "__background__")


class ClassTableBuilder:
    """Equal names are one class. With `has_background`, class 0 is the background."""

    def __init__(self, *, has_background: bool = True) -> None:
        self._has_background = has_background
        self._categories = [BACKGROUND] if has_background else []
        self._class_ids: dict[str, int] = {}

    @property
    def classes(self) -> ClassTable:
        return ClassTable(tuple(self._categories))

    def add_class(self, name: str, color: Any = None, is_thing: bool = True) -> int | None:
        """Return the id of the class `name`, which is added if it is new, or None for void."""
        key = normalize_name(name)
        if key == VOID_NAME:
            return None
        if self._has_background and is_background_name(key):
            return 0
        class_id = self._class_ids.setdefault(key, len(self._categories))
        if class_id == len(self._categories):
            check_class_limit(class_id + 1)
            self._categories.append(Category(name.strip(), parse_color(color, class_id), is_thing))
        elif self._categories[class_id].is_thing != is_thing:
            raise InputError(f"{name!r} is both a thing and stuff. Give it one `isthing`.")
        return class_id
