"""Writing "CVAT for images 1.1", with exact masks."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from udaplugins.data.formats.class_table_builder import VOID_NAME
from udaplugins.data.formats.label_writer import ImageName, LabelWriter
from udaplugins.data.formats.text_files import check_printable_names, find_background_id
from udaplugins.data.formats.vector.shapes import crop_drawn_masks
from udaplugins.structures import Category, ClassTable, Label
from udaplugins.utils import InputError, write_atomically, write_json

_INVALID_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class CvatWriter(LabelWriter):
    """A CVAT task must have its labels before an upload: the second index file defines them."""

    index_files = ("annotations.xml", "cvat_labels.json")

    def __init__(self, directory: Path, classes: ClassTable) -> None:
        super().__init__(directory, classes)
        check_printable_names(classes, "cvat")
        for name in classes.names:
            _check_xml_text(name)

    def write_label(self, image: ImageName, label: Label) -> str:
        """Return the `<image>` element, without its id."""
        _check_xml_text(image.name)
        height, width = label.segment_map.shape
        element = Element("image", name=image.name, width=str(width), height=str(height))
        for name, segment, left, top, mask in crop_drawn_masks(label, self.classes):
            is_thing = segment is not None and self.classes[segment.class_id].is_thing
            edges = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
            runs = np.diff(edges, prepend=0, append=mask.size).tolist()
            fields = {
                **{"label": name, "source": "auto", "occluded": 0, "rle": str(runs)[1:-1]},
                **{"left": left, "top": top, "width": mask.shape[1], "height": mask.shape[0]},
                "z_order": 0 if is_thing else -1,  # So a shape drawn later covers stuff and void.
            }
            shape = SubElement(element, "mask", {key: str(x) for key, x in fields.items()})
            if segment is not None and is_thing:
                SubElement(shape, "attribute", name="score").text = f"{segment.score:.6f}"
                SubElement(shape, "attribute", name="iscrowd").text = str(
                    bool(segment.is_crowd)
                ).lower()
        indent(element, level=1)
        return tostring(element, "unicode")

    def write_index(self, entries: Sequence[Any]) -> None:
        categories = list(self.classes)
        if find_background_id(self.classes) is not None:
            categories.append(Category(VOID_NAME, (0, 0, 0), is_thing=False))
        labels = [_describe_label(category) for category in categories]
        task = {"id": 0, "name": "udaplugins", "size": len(entries), "mode": "annotation"}
        meta = _create_element("meta", {"task": {**task, "labels": labels}})
        indent(meta, level=1)
        with (
            write_atomically(self.directory / self.index_files[0]) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as file,
        ):
            file.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n')
            file.write(f"  <version>1.1</version>\n  {tostring(meta, 'unicode')}\n")
            for image_id, entry in enumerate(entries):
                file.write(f'  <image id="{image_id}"{entry.removeprefix("<image")}\n')
            file.write("</annotations>\n")
        write_json(self.directory / self.index_files[1], labels)


def _check_xml_text(name: str) -> None:
    if match := _INVALID_CHARACTER.search(name):
        raise InputError(
            f"The name {name!r} has the character {match[0]!r}, which XML cannot hold. Rename it, "
            "or choose another --format."
        )


def _describe_label(category: Category) -> dict[str, Any]:
    """Return a label as CVAT's raw label editor takes it."""
    is_thing = str(category.is_thing).lower()
    attributes = [("isthing", "checkbox", is_thing, [is_thing])]
    if category.is_thing:
        attributes.append(("iscrowd", "checkbox", "false", ["false"]))
        attributes.append(("score", "number", "1", ["0", "1", "0.000001"]))  # Range and step
    keys = "name", "input_type", "default_value", "values"
    return {
        "name": category.name,
        "color": f"#{bytes(np.clip(category.color, 0, 255).tolist()).hex()}",
        "type": "any",
        "attributes": [dict(zip(keys, x, strict=True), mutable=False) for x in attributes],
    }


def _create_element(tag: str, value: Any) -> Element:
    """Convert a JSON value. The items of `labels` are `label` elements, and so on."""
    element = Element(tag)
    if isinstance(value, dict):
        element.extend([_create_element(key, x) for key, x in value.items()])
    elif tag == "values":
        element.text = "\n".join(value)
    elif isinstance(value, list):
        element.extend([_create_element(tag.removesuffix("s"), x) for x in value])
    else:
        element.text = str(value)
    return element
