import pytest

from tests.support import TOY_CLASSES, build_tiny_config
from udaplugins.config.values import get_class_table
from udaplugins.structures import Category, ClassTable
from udaplugins.utils import InputError


def test_class_table_round_trips_through_config():
    cfg = build_tiny_config(classes=TOY_CLASSES)
    assert get_class_table(cfg) == TOY_CLASSES
    assert (cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, cfg.MODEL.ROI_HEADS.NUM_CLASSES) == (4, 2)


def test_get_ids_ignores_case_and_suggests_nearest_name():
    assert TOY_CLASSES.get_ids(["Dog", "SKY"], "KEY") == [3, 2]
    with pytest.raises(InputError, match=r"KEY names 'gras'.*Did you mean 'grass'"):
        TOY_CLASSES.get_ids(["gras"], "KEY")


def test_union_joins_by_name_and_rejects_thing_stuff_conflict():
    other = ClassTable((Category("Sky", (1, 1, 1), False), Category("cow", (2, 2, 2), True)))
    assert TOY_CLASSES.union(other).names == ["grass", "cat", "sky", "dog", "cow"]
    with pytest.raises(InputError, match="'cat' is a thing in one"):
        TOY_CLASSES.union(ClassTable((Category("cat", (0, 0, 0), False),)))


def test_class_table_rejects_duplicate_names():
    with pytest.raises(InputError, match="2 classes are named 'cat'"):
        ClassTable((*TOY_CLASSES, Category("Cat", (0, 0, 0), True)))


def test_get_class_table_gives_hint_without_classes():
    with pytest.raises(InputError, match="resolve_classes"):
        get_class_table(build_tiny_config({"DATASETS.TRAIN": "some/directory"}))
