import numpy as np
import pytest

from tests.data.shape_datasets import get_refusal_message, read_areas, write_files
from udaplugins.data import open_dataset

POLYGON = '<polygon label="car" points="0.00,0.00;10.00,0.00;10.00,5.00;0.00,5.00" {}/>'
MASK = '<mask label="car" rle="1, 3, 2" left="20" top="10" width="3" height="2" {}/>'
LABELS = """<labels>
  <label><name>car</name><color>#ff0080</color><type>any</type></label>
  <label><name>night</name><type>tag</type></label>
  <label><name>dog</name></label>
</labels>"""


def format_image(shapes=POLYGON, fields='name="a.png"'):
    return f'<image id="0" {fields} width="40" height="20">{shapes.format("")}</image>'


def format_xml(body, scope="task"):
    meta = f"<meta><{scope}>{LABELS}</{scope}></meta>"
    return f"<annotations><version>1.1</version>{meta}{body}</annotations>"


def write_task(directory, shapes, scope="task"):
    content = format_xml(format_image(shapes), scope)
    return write_files(directory, {"images/a.png": None, "annotations.xml": content})


@pytest.mark.parametrize("scope", ["task", "job", "project"])
def test_cvat_reads_labels_and_row_major_mask(tmp_path, scope):
    dataset = open_dataset(str(write_task(tmp_path, MASK, scope)))
    assert dataset.classes.names == ["background", "car", "dog"]
    assert dataset.classes[1].color == (255, 0, 128)
    segment_map = dataset.read_label(dataset.records[0]).segment_map
    assert np.argwhere(segment_map == 2).tolist() == [[10, 21], [10, 22], [11, 20]]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (POLYGON + MASK.format(""), [("car", 3), ("car", 50)]),
        ((POLYGON + MASK).replace("{}", 'group_id="0"'), [("car", 3), ("car", 50)]),
        ((POLYGON + MASK).replace("{}", 'group_id="4"'), [("car", 53)]),
        (POLYGON + '<polygon label="dog" points="0,0;2,0;2,2;0,2"/>', [("car", 46), ("dog", 4)]),
        (POLYGON + '<polygon label="dog" points="0,0;2,0;2,2;0,2" z_order="-1"/>', [("car", 50)]),
        (
            POLYGON + '<box label="dog" xtl="8" ytl="0" xbr="12" ybr="5"/>',
            [("car", 50), ("void", 10)],
        ),
        (
            POLYGON.format('group_id="1"')
            + '<box label="car" xtl="0" ytl="0" xbr="12" ybr="6" group_id="1"/>',
            [("car", 50)],
        ),
        (POLYGON + '<tag label="night"/><points label="dog" points="1,1"/>', [("car", 50)]),
    ],
)
def test_cvat_combines_shapes(tmp_path, shapes, expected):
    assert read_areas(write_task(tmp_path, shapes)) == {"a.png": expected}


def test_cvat_rotates_ellipse_clockwise(tmp_path):
    write_task(tmp_path, '<ellipse label="car" cx="20" cy="10" rx="12" ry="3" rotation="45"/>')
    dataset = open_dataset(str(tmp_path))
    mask = dataset.read_label(dataset.records[0]).segment_map == 2
    assert (mask[16, 26], mask[3, 26]) == (True, False)
    assert mask.sum() == pytest.approx(np.pi * 36, rel=0.05)


def test_cvat_keeps_project_subsets_apart(tmp_path):
    body = format_image(POLYGON, 'name="a.png" subset="Train"')
    body += format_image(MASK, 'name="a.png" subset="Test"')
    files = {"images/Train/a.png": None, "images/Test/a.png": None}
    write_files(tmp_path, files | {"annotations.xml": format_xml(body, "project")})
    assert read_areas(tmp_path) == {"a.png": [("car", 50)]}
    assert read_areas(tmp_path / "images/Test") == {"a.png": [("car", 3)]}
    (tmp_path / "images/Train/a.png").unlink()
    assert "Train/a.png" in get_refusal_message(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [
        ("frame_000001", "images/frame_000001.PNG", "frame_000001.PNG"),
        ("a.png", "photos/raw/a.png", "a.png"),
        ("share/a.png", "a.png", "share/a.png"),
    ],
)
def test_cvat_finds_image(tmp_path, name, file, expected):
    write_files(
        tmp_path, {file: None, "job.xml": format_xml(format_image(fields=f'name="{name}"'))}
    )
    assert read_areas(tmp_path / "job.xml") == {expected: [("car", 50)]}


ENTITIES = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (format_xml('<track id="0" label="car"/>'), "CVAT for images 1.1"),
        (format_xml(format_image())[:-20], "is not CVAT XML"),
        (format_xml(format_image() * 2), "a.png twice"),
        (format_xml(format_image(MASK.replace("1, 3", "1, 99999999999"))), "a mask of a.png"),
        (format_xml(format_image(MASK.replace('top="10"', ""))), "a mask of a.png"),
        (
            f'<!DOCTYPE a [<!ENTITY e0 "{"x" * 1000}">{ENTITIES}]>{format_xml("&e9;")}',
            "amplification",
        ),
        (f'<!DOCTYPE a [<!ENTITY e SYSTEM "entity.txt">]>{format_xml("&e;")}', "undefined entity"),
    ],
    ids=["track", "truncated", "repeated", "long run", "no top", "expansion", "external entity"],
)
def test_cvat_refuses_invalid_file(tmp_path, content, expected):
    files = {"images/a.png": None, "annotations.xml": content, "entity.txt": format_image()}
    assert expected in get_refusal_message(write_files(tmp_path, files))
