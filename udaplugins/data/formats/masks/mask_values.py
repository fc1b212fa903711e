"""Deciding, once for a dataset, how the values of its masks encode classes.

One file can be ambiguous: 0 and 255 may be a class and void, two colors, or a binary mask. The
encodings are `ids` (stored values), `grays` (a palette's gray levels as ids, as PNG optimizers
leave them), `colors`, and `binary` (black and white for a list of two classes).
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from udaplugins.data.dataset import Record
from udaplugins.data.formats.class_table_builder import is_background_name
from udaplugins.data.formats.masks.class_lists import VOC_VOID_COLOR, ClassList
from udaplugins.data.formats.masks.mask_files import (
    BLACK,
    GRAY,
    SAMPLE_SIZE,
    WHITE,
    Mask,
    describe_blur,
    pack_color,
    read_mask,
    sample_masks,
    unpack_color,
)
from udaplugins.structures import Label, Segment
from udaplugins.utils import InputError, format_truncated_list

ClassIds = dict[int, int | None]  # None is void.


class MaskDecoder:
    """Reads a record's label, with one segment per class.

    Attributes:
        encodings: those that fit most masks of a sample of `records`.
    """

    def __init__(self, class_list: ClassList, records: Sequence[Record]) -> None:
        self.class_list, entries = class_list, class_list.entries
        by_value: ClassIds = dict.fromkeys([255] if class_list.void is None else class_list.void)
        by_value |= {entry.value: class_id for class_id, entry in enumerate(entries)}
        self._names_by_color = defaultdict(list)
        for entry in entries:
            # Black is void unless a class has it, as a background without a color does.
            if color := entry.color or (is_background_name(entry.name) and (0, 0, 0)):
                self._names_by_color[pack_color(color)].append(entry.name)
        by_color: ClassIds = {BLACK: None, pack_color(VOC_VOID_COLOR): None}
        for packed, (name, *other_names) in self._names_by_color.items():
            by_color[packed] = class_list.classes.find(name)
            if other_names:
                del by_color[packed]
        self._lookups = {
            "ids": by_value,
            "grays": {x * GRAY: class_id for x, class_id in by_value.items() if 0 <= x < 256},
            "colors": by_color if any(entry.color for entry in entries) else {},
        }
        if class_list.encoding:
            self._lookups = {class_list.encoding: self._lookups[class_list.encoding]}
        elif (
            (len(entries), entries[0].value) == (2, 0)
            and 255 not in (class_list.void or ())
            and by_color.get(WHITE, 1) == 1 != by_color.get(BLACK)
        ):
            self._lookups["binary"] = {BLACK: 0, WHITE: 1}
        self.encodings = list(self._lookups)
        self._excluded_encodings: set[str] = set()
        self._choose_encodings(records)

    def _find_class_ids(self, mask: Mask) -> dict[str, ClassIds]:
        """Return the class id of each value, for each encoding that lists all of the mask's."""
        candidates = {}
        for encoding, lookup in self._lookups.items():
            keys = list(mask.colors if encoding == "ids" else mask.colors.values())
            if all(key in lookup for key in keys) and (encoding, mask.storage) != ("ids", "rgb"):
                candidates[encoding] = dict(zip(mask.colors, map(lookup.get, keys), strict=True))
        return candidates

    def _choose_encodings(self, records: Sequence[Record]) -> None:
        # By encoding: the number of masks that it fits, by their class ids
        counts: dict[str, Counter[frozenset[int | None]]] = {x: Counter() for x in self._lookups}
        has_other_colors = set[str]()  # The encodings that fit a mask that is not black and white
        white_mask, informative_count, is_mixed = "", 0, False
        # Before a refusal, every mask is searched for one that shows 255 to be real void.
        for mask in sample_masks(records, lambda: bool(self.encodings)):
            found = self._find_class_ids(mask)
            for encoding, class_ids in found.items():
                counts[encoding][frozenset(class_ids.values())] += 1
            if not set(mask.colors.values()) <= {BLACK, WHITE}:
                has_other_colors.update(found)
            elif WHITE in mask.colors.values():
                white_mask = mask.path
            if white_mask and not self.class_list.encoding:
                suspects = {"ids", "grays"} - has_other_colors
                self._excluded_encodings = {x for x in suspects if self._lacks_class(counts[x])}
                is_mixed = self._is_mixed(counts)
            best_count = max(x.total() for x in counts.values())
            best = (x for x in counts if counts[x].total() == best_count)
            self.encodings = [x for x in best if x not in self._excluded_encodings]
            informative_count += len(mask.colors) > 1
            if informative_count >= SAMPLE_SIZE and not (self._excluded_encodings or is_mixed):
                break
        if is_mixed or not self.encodings:
            names = format_truncated_list([x.name for x in self.class_list.entries if x.value])
            raise InputError(
                f"Masks such as {white_mask} hold only 0 and 255. By {self.class_list.origin}, "
                f"255 is void, but no mask has both it and {names}. If 255 is a class, give it "
                'that id in a classes.json and in all masks. If it is void, add "encoding": "ids".'
            )

    def _lacks_class(self, counts: Counter[frozenset[int | None]]) -> bool:
        """Return whether void occurs instead of a second class, as a white foreground would."""
        class_ids = frozenset[int | None]().union(*counts)
        return None in class_ids and len(class_ids) <= min(2, len(self.class_list.entries))

    def _is_mixed(self, counts: dict[str, Counter[frozenset[int | None]]]) -> bool:
        """Return whether some masks of two classes seem to store 0 and 1, and others 0 and 255."""
        ids = counts["ids"]
        return (
            "binary" in counts
            and counts["binary"].total() < ids.total()
            and min(ids[frozenset({0, 1})], ids[frozenset({0, None})]) > 1
            and not any({1, None} <= class_ids for class_ids in ids)
        )

    def __call__(self, record: Record) -> Label:
        mask = read_mask(record["label_file_name"])
        class_ids = self._resolve_class_ids(mask)
        segments = {x: Segment(i) for x, i in class_ids.items() if i is not None}
        label = Label.from_ids(mask.pixels, segments)
        if len(set(segments.values())) < len(segments):  # A palette can repeat a color.
            return label.with_merged_stuff(self.class_list.classes.as_stuff())
        return label

    def _resolve_class_ids(self, mask: Mask) -> ClassIds:
        found = self._find_class_ids(mask)
        candidates = [found[encoding] for encoding in self.encodings if encoding in found]
        if not candidates:  # A dataset may mix files of ids with files of colors.
            if self._excluded_encodings & found.keys():
                raise InputError(
                    f"{mask.path} holds ids, but other masks hold only 0 and 255. Store all in one "
                    'way or, if 255 is void, add "encoding": "ids" to a classes.json.'
                )
            usable = ("ids",) if mask.storage == "gray" else ("ids", "grays", "colors")
            candidates = [found[encoding] for encoding in usable if encoding in found]
        if not candidates:
            raise self._create_unlisted_error(mask)
        # An encoding that only lacks a class for black or white does not contradict the others.
        candidates.sort(key=lambda class_ids: list(class_ids.values()).count(None))
        best = candidates[0]
        if mask.storage != "gray" and any(
            class_id not in (None, best[x]) for other in candidates for x, class_id in other.items()
        ):
            raise InputError(
                f"{mask.path} gives other classes by its stored values than by its colors. "
                'In a classes.json, set "encoding" to "ids" or "colors".'
            )
        return best

    def _create_unlisted_error(self, mask: Mask) -> InputError:
        origin, encoding = self.class_list.origin, self.encodings[0]
        if mask.storage == "rgb" or encoding in ("colors", "binary"):
            for color in mask.colors.values():
                if len(names := self._names_by_color.get(color, [])) > 1:
                    return InputError(
                        f"{mask.path} has the color {unpack_color(color)}, which {origin} gives to "
                        f"{' and '.join(map(repr, names))}. Give each class its own color."
                    )
            encoding = encoding if encoding == "binary" else "colors"
        lookup = self._lookups.get(encoding, {})
        keys = {x: x if encoding == "ids" else color for x, color in mask.colors.items()}
        values = [x for x, key in keys.items() if key not in lookup] or list(keys)
        hint = describe_blur(mask, values) or (
            "Add them to it as classes, or as `void` in a classes.json. If they number objects, "
            "put instance-masks: before the dataset's path."
        )
        listed = format_truncated_list(mask.format_values(values))
        return InputError(
            f"{mask.path} has the values {listed}, which {origin} does not list. {hint}"
        )
