"""Telling label maps and previews from photos, by their names alone.

A word such as "mask" is never enough: the photos that a file was derived from must exist too.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence


def _parse_words(text: str) -> frozenset[str]:
    """Return the words in `text`, and their plurals."""
    return frozenset(word + ending for word in text.split() for ending in ("", "s"))


_LABEL_WORDS = _parse_words(
    "mask label labelid labelmap lbl annotation annot anno ann gt gtfine groundtruth truth seg "
    "segmap segmentation segmentationclass segmentationobject semantic instance panoptic trimap "
    "trainannot valannot testannot pixelmap"
)
_DERIVED_WORDS = _LABEL_WORDS | _parse_words(
    "visualization visualisation viz overlay preview prediction pred thumbnail thumb outline "
    "flow cellprob"
)
# Beside labels, these are previews too. Elsewhere they can name photos, as in vis/ and ir/.
_PREVIEW_WORDS = _parse_words("vis visual visualized result output debug drawn plot annotated")
_PHOTO_WORDS = _parse_words("image img photo")
# These occur in the names of both a photo and its label, or in either alone.
_NEUTRAL_WORDS = _PHOTO_WORDS | _parse_words(
    "train training val valid validation test tr ts dir class object id map color colour rgb gray "
    "binary raw sat fine coarse ground cp png jpg jpeg tif tiff ome"
)
_TOKEN = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+")
_JPEG_SUFFIXES = ".jpg", ".jpeg"

type _Tokens = tuple[str, ...]


def _split_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text)
    text = text.replace("leftImg8bit", "image").replace("cp_output", "overlay")
    return " ".join(_TOKEN.findall(text)).lower().split()


def _tokenize_stem(file_name: str) -> _Tokens:
    return tuple(x for x in _split_words(file_name.rpartition(".")[0]) if x not in _NEUTRAL_WORDS)


def _list_source_stems(file_name: str, tokens: _Tokens) -> Iterator[_Tokens]:
    """Yield the stems of the photos that `a_mask`, `a_mask_2` or `mask_a` may be derived from."""
    if _DERIVED_WORDS.isdisjoint(tokens):
        return
    start, end = 0, len(tokens)
    while start < end and tokens[start] in _DERIVED_WORDS:
        start += 1
    if start:
        yield tokens[start:]
    end -= tokens[-1].isdigit() and not file_name.lower().endswith(_JPEG_SUFFIXES)
    while end and tokens[end - 1] in _DERIVED_WORDS:
        end -= 1
        yield tokens[:end]


def _get_last_word(directory_name: str) -> str:
    """Return the word that says what a directory holds: `mask` for `train_mask_png_2017`."""
    words = [x for x in _split_words(directory_name) if not x.isdigit()]
    specific_words = [x for x in words if x not in _NEUTRAL_WORDS]
    return (specific_words or [x for x in words if x in _PHOTO_WORDS] or [""])[-1]


def _find_derived_root(directory: str, words: Collection[str]) -> str:
    """Return the outermost directory of this path that one of `words` names, or else ""."""
    root, parts = "", directory.split("/")
    for depth, part in enumerate(parts, 1):
        if (word := _get_last_word(part)) in _PHOTO_WORDS:
            root = ""  # As in segmentation/images/
        elif word in words:
            root = root or "/".join(parts[:depth])
    return root


def find_derived_images(names: Sequence[str], is_labeled: bool) -> set[str]:
    """Return the label maps and previews among `names`, which are relative POSIX paths."""
    files: dict[str, dict[str, _Tokens]] = defaultdict(dict)  # By directory, and then by name
    for name in names:
        directory, _, file_name = name.rpartition("/")
        files[directory][name] = _tokenize_stem(file_name)
    words = _DERIVED_WORDS | _PREVIEW_WORDS if is_labeled else _DERIVED_WORDS
    groups: dict[str, dict[str, _Tokens]] = defaultdict(dict)
    derived = set()
    for directory, tokens_by_name in files.items():
        stems = set(tokens_by_name.values())
        derived |= {
            name
            for name, tokens in tokens_by_name.items()
            if not stems.isdisjoint(_list_source_stems(name, tokens))
        }
        groups[_find_derived_root(directory, words)] |= tokens_by_name
    photo_stems = set(groups.pop("", {}).values())
    photo_parents = _find_photo_parents(files)
    for root, tokens_by_name in groups.items():
        parent, _, root_name = root.rpartition("/")
        match_count = sum(
            not photo_stems.isdisjoint([tokens, *_list_source_stems(name, tokens)])
            for name, tokens in tokens_by_name.items()
        )
        has_sources = 2 * match_count >= min(len(tokens_by_name), len(photo_stems)) > 0
        # The names of one mask per object, or of labels of other splits, match no photo.
        if has_sources or (parent in photo_parents and _get_last_word(root_name) in _LABEL_WORDS):
            derived.update(tokens_by_name)
    return derived


def _find_photo_parents(directories: Collection[str]) -> set[str]:
    """Return the directories that contain one such as `images/` or `JPEGImages/`."""
    paths = [directory.split("/") for directory in directories]
    return {
        "/".join(parts[:depth])
        for parts in paths
        for depth, part in enumerate(parts)
        if _get_last_word(part) in _PHOTO_WORDS
    }
