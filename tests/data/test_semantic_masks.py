import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import get_shared_path, save_palette_png, save_png
from udaplugins.data import open_dataset
from udaplugins.data.builtin.cityscapes import CLASSES, LABEL_ID_TO_CLASS_ID
from udaplugins.utils import InputError

ENTRIES = [
    {"id": 9, "name": "car", "color": [0, 0, 142]},
    {"id": 2, "name": "road", "color": [128, 64, 128]},
    {"id": 5, "name": "wall", "color": [70, 70, 70]},
]
IDS = np.array([[2, 5], [9, 255]], np.uint8)
COLORS = np.array([[[128, 64, 128], [70, 70, 70]], [[0, 0, 142], [0, 0, 0]]], np.uint8)
EXPECTED = [[0, 1], [2, 255]]


def write_masks_dataset(directory, write, entries=ENTRIES):
    save_png(directory / "images/a b/x.1.jpg", np.zeros((2, 2, 3), np.uint8))
    (directory / "labels/a b").mkdir(parents=True)
    write(directory / "labels/a b/x.1.png")
    (directory / "classes.json").write_text(json.dumps({"classes": entries}), encoding="utf-8-sig")
    return directory


def read_semantic_map(directory, index=0):
    dataset = open_dataset(str(directory))
    return dataset.read(dataset.records[index])[1].to_semantic_map(255, ignore_crowds=False)


WRITERS = {
    "gray": lambda path: save_png(path, IDS),
    "16 bits": lambda path: save_png(path, IDS.astype(np.uint16)),
    "16 bits as RGB": lambda path: save_png(path, np.dstack([IDS.astype(np.uint16)] * 3)),
    "gray with alpha": lambda path: Image.fromarray(IDS).convert("LA").save(path),
    "gray as RGB": lambda path: Image.fromarray(IDS).convert("RGB").save(path),
    "palette": lambda path: save_palette_png(path, IDS),
    "optimized gray": lambda path: save_palette_png(
        path, np.array([[0, 1], [2, 3]]), IDS.reshape(4, 1).repeat(3, axis=1)
    ),
    "colors": lambda path: Image.fromarray(COLORS).save(path),
    "colors with alpha": lambda path: Image.fromarray(COLORS).convert("RGBA").save(path),
    "optimized colors": lambda path: Image.fromarray(COLORS).quantize(4).save(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_masks_format_reads_same_label_from_every_encoding(tmp_path, kind):
    assert read_semantic_map(write_masks_dataset(tmp_path, WRITERS[kind])).tolist() == EXPECTED
    classes = open_dataset(str(tmp_path)).classes
    assert (classes.names, classes.things) == (["road", "wall", "car"], [])


@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_masks_format_accepts_255_as_class_id(tmp_path, mode):
    mask = Image.fromarray(np.array([[0, 255], [0, 0]], np.uint8)).convert(mode)
    entries = [{"id": 0, "name": "ground"}, {"id": 255, "name": "crack"}]
    assert read_semantic_map(write_masks_dataset(tmp_path, mask.save, entries)).tolist() == [
        [0, 1],
        [0, 0],
    ]


def test_masks_format_names_unlisted_value(tmp_path):
    with pytest.raises(InputError, match=r"x\.1\.png has the values 5, which .*classes\.json"):
        read_semantic_map(write_masks_dataset(tmp_path, WRITERS["gray"], ENTRIES[:2]))


def test_masks_format_rejects_palette_that_contradicts_indices(tmp_path):
    def write(path):
        palette = np.zeros((256, 3), int)
        palette[[2, 9]] = ENTRIES[0]["color"], ENTRIES[1]["color"]
        save_palette_png(path, np.array([[2, 2], [9, 9]]), palette)

    with pytest.raises(InputError, match="other classes by its stored values than by its colors"):
        read_semantic_map(write_masks_dataset(tmp_path, write))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"classes\.json is missing"),
        ("{", "is not a list of classes"),
        ('[{"id": 1}]', "lacks the field 'name'"),
        ('[{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]', "the same id"),
    ],
)
def test_masks_format_reports_invalid_classes_json(tmp_path, content, message):
    index = write_masks_dataset(tmp_path / "data", WRITERS["gray"]) / "classes.json"
    index.unlink() if content is None else index.write_text(content)
    with pytest.raises(InputError, match=message):
        open_dataset(str(index.parent))


def test_masks_format_matches_panoptic_labels_of_real_data(tmp_path):
    benchmark_directory = get_shared_path("bench/carla2kitti")
    shutil.copyfile(benchmark_directory / "classes.json", tmp_path / "classes.json")
    (tmp_path / "val").mkdir()
    for part in ("images", "labels"):
        (tmp_path / "val" / part).symlink_to(benchmark_directory / "target_val" / part)
    assert np.array_equal(
        read_semantic_map(tmp_path / "val", 3),
        read_semantic_map(benchmark_directory / "target_val", 3),
    )


def test_masks_format_matches_kitti_colors(tmp_path):
    kitti = get_shared_path("formats/kitti_semantics/training")
    entries = [
        {"id": label_id, "name": CLASSES[i].name, "color": CLASSES[i].color}
        for label_id, i in LABEL_ID_TO_CLASS_ID.items()
    ]
    void = sorted(set(range(34)) - LABEL_ID_TO_CLASS_ID.keys())
    (tmp_path / "classes.json").write_text(json.dumps({"classes": entries, "void": void}))
    (tmp_path / "images").symlink_to(kitti / "image_2")
    (tmp_path / "labels").symlink_to(kitti / "semantic")
    semantic = read_semantic_map(tmp_path)
    colors = np.asarray(Image.open(kitti / "semantic_rgb/000002_10.png"))
    labeled = semantic != 255
    assert labeled.mean() > 0.8
    palette = np.array([category.color for category in CLASSES])
    assert np.array_equal(palette[semantic[labeled]], colors[labeled])


TWO_CLASSES = [{"id": 0, "name": "background"}, {"id": 1, "name": "crack"}]
BLACK, WHITE, RED, BLUE = [0, 0, 0], [255, 255, 255], [250, 10, 10], [0, 0, 142]
BINARY = np.array([[0, 255]], np.uint8)


def add_colors(*colors):
    names = "background", "crack", "rust", "spare"
    return [{"id": i, "name": names[i], "color": color} for i, color in enumerate(colors)]


def create_palette_image(indices, palette):
    image = Image.fromarray(np.array(indices, np.uint8))
    image.putpalette(np.ravel(palette).tolist())
    return image


def read_masks(directory, masks, classes=None, **options):
    """Write PIL images or nested lists as a dataset, and return their maps of class ids."""
    (directory / "masks").mkdir(exist_ok=True)
    for index, mask in enumerate(masks):
        mask = mask if isinstance(mask, Image.Image) else Image.fromarray(np.array(mask, np.uint8))
        mask.save(directory / f"masks/{index:03d}.png")
        save_png(directory / f"images/{index:03d}.png", np.zeros(mask.size[::-1], np.uint8))
    if classes:
        (directory / "classes.json").write_text(json.dumps({"classes": classes, **options}))
    dataset = open_dataset(str(directory))
    labels = map(dataset.read_label, dataset.records)
    return [label.to_semantic_map(255, ignore_crowds=False).tolist() for label in labels]


BINARY_MASKS = {
    "gray": Image.fromarray(BINARY),
    "0 and 1": Image.fromarray(BINARY // 255),
    "1 bit": Image.fromarray(BINARY).convert("1"),
    "16 bits": Image.fromarray(BINARY.astype(np.uint16) * 257),
    "RGB": Image.fromarray(BINARY).convert("RGB"),
    "palette": create_palette_image([[0, 1]], [BLACK, WHITE]),
    "inverting LUT": create_palette_image(BINARY, np.arange(256)[::-1].repeat(3)),
    "alpha": Image.fromarray(np.dstack([0 * BINARY] * 3 + [BINARY])),
}


@pytest.mark.parametrize("classes", [None, TWO_CLASSES, add_colors(BLACK, WHITE)])
@pytest.mark.parametrize("kind", BINARY_MASKS)
def test_masks_format_reads_foreground_of_binary_masks(tmp_path, kind, classes):
    assert read_masks(tmp_path, [BINARY_MASKS[kind], [[0]]], classes) == [[[0, 1]], [[0]]]
    table = open_dataset(str(tmp_path)).classes
    assert (table.names, table.things) == (["background", "crack" if classes else "foreground"], [])


@pytest.mark.parametrize(
    ("masks", "classes", "options", "expected"),
    [
        ([BINARY, [[1, 255]]], TWO_CLASSES, {}, [[[0, 255]], [[1, 255]]]),
        ([BINARY, [[0, 1]]], add_colors(BLACK, WHITE), {}, [[[0, 255]], [[0, 1]]]),
        ([BINARY], TWO_CLASSES, {"encoding": "ids"}, [[[0, 255]]]),
        ([BINARY], TWO_CLASSES[:1], {}, [[[0, 255]]]),
        ([BINARY, BINARY_MASKS["1 bit"]], TWO_CLASSES, {}, [[[0, 1]], [[0, 1]]]),
        ([BINARY], add_colors(BLACK, WHITE), {"void": 255}, [[[0, 1]]]),
        ([BINARY], add_colors(WHITE, BLACK), {}, [[[1, 0]]]),
        ([BINARY, [[128]]], add_colors(BLACK, [128] * 3, WHITE), {}, [[[0, 2]], [[1]]]),
        (
            [[[RED, BLUE]], [[BLACK]], [[0]]],
            add_colors(RED, BLUE),
            {},
            [[[0, 1]], [[255]], [[255]]],
        ),
        ([[[0, 1]], [[BLACK]]], add_colors(RED, BLUE), {}, [[[0, 1]], [[0]]]),
        ([[[BLACK, BLUE]]], add_colors(None, "#00008e"), {}, [[[0, 1]]]),
        (
            [[[BLACK, BLUE]]],
            [{**add_colors(None)[0], "name": "road"}, add_colors(None, BLUE)[1]],
            {},
            [[[255, 1]]],
        ),
        ([create_palette_image([[0, 1]], [BLACK, BLUE])], add_colors(None, BLUE), {}, [[[0, 1]]]),
        (
            [[[0, 1]], [[1, 0]], [[BLUE, RED]]],
            add_colors(RED, BLUE),
            {},
            [[[0, 1]], [[1, 0]], [[1, 0]]],
        ),
        ([[[BLACK, RED]]], None, {}, [[[0, 1]]]),
    ],
)
def test_masks_format_decides_encoding_for_whole_dataset(
    tmp_path, masks, classes, options, expected
):
    assert read_masks(tmp_path, masks, classes, **options) == expected


@pytest.mark.parametrize("options", [{}, {"void": 255}])
def test_masks_format_keeps_void_if_class_is_rare(tmp_path, options):
    maps = read_masks(tmp_path, [[[1, 255]], *[BINARY] * 60], TWO_CLASSES, **options)
    assert maps == [[[1, 255]], *[[[0, 255]]] * 60]


def test_masks_format_rejects_mask_that_contradicts_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("udaplugins.data.formats.masks.mask_files._MAX_SAMPLE_SIZE", 1)
    with pytest.raises(
        InputError, match=r"001\.png holds ids, but other masks hold only 0 and 255"
    ):
        read_masks(tmp_path, [BINARY, [[1, 255]], BINARY], TWO_CLASSES)


BLURRED = [[0, 0, 0, 60, 190, 255, 255, 255, 120, 0]]


@pytest.mark.parametrize(
    ("masks", "classes", "options", "message"),
    [
        ([BINARY], TWO_CLASSES, {"void": 255}, "255 is void, but no mask has both it and crack"),
        ([BINARY], add_colors(None, None, None), {}, "both it and crack, rust"),
        ([BINARY, [[0, 1]]] * 2, TWO_CLASSES, {}, "both it and crack"),
        ([[[RED]]], add_colors(BLUE, RED, WHITE, RED), {}, "gives to 'crack' and 'spare'"),
        ([BINARY, BLURRED], TWO_CLASSES, {}, r"001\.png has the values 60, 120, 190.*anti-aliased"),
        ([BLURRED], None, {}, r"000\.png has the values 60, 120, 190.*anti-aliased"),
        ([[[7] * 9]], TWO_CLASSES, {}, "values 7, .* Add them"),
    ],
)
def test_masks_format_rejects_ambiguous_values(tmp_path, masks, classes, options, message):
    with pytest.raises(InputError, match=message):
        read_masks(tmp_path, masks, classes, **options)


@pytest.mark.parametrize(("name", "options"), [("JPEG", {}), ("TIFF", {"compression": "jpeg"})])
def test_masks_format_rejects_jpeg(tmp_path, name, options):
    write_masks_dataset(tmp_path, lambda path: Image.fromarray(IDS).save(path, name, **options))
    with pytest.raises(InputError, match=r"x\.1\.png is a JPEG"):
        read_semantic_map(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, café wall"),
        (
            "_Classes.CSV",
            'Export\r\n\r\nclass;pixel value;\r\n"café wall";1.0;\r\nbackground;0;\r\n;;',
        ),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\ncafé wall,1,2,3\n"),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\n\ncafé wall:1,2,3::",
        ),
        ("labelmap.txt", "café wall:1, 2, 3\r\nignored:224,224,192::\r\n"),
        ("class_names.txt", "__ignore__\n_background_\ncafé wall\n"),
        ("classes.json", '{"0": "background", "1": "café wall"}'),
        ("classes.json", '{"café wall": 1, "background": 0}'),
        ("classes.json", '["background", "café wall"]'),
    ],
)
def test_masks_format_reads_class_lists(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_masks(tmp_path, [[[1, 0]]]) == [[[1, 0]]]
    assert open_dataset(str(tmp_path)).classes.names == ["background", "café wall"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("_classes.csv", "0, background\n1, a", "no header"),
        ("_classes.csv", "Pixel Value, Class\n0, a, b", "does not have the columns"),
        ("_classes.csv", "Pixel Value, Class\n#N/A, a\n1, b", "#N/A"),
        ("labelmap.txt", "a:1,2::", "the line 'a:1,2::' is not"),
        ("class_names.txt", "road\ncar", "'road', may have the id 0 or 1"),
    ],
)
def test_masks_format_reports_invalid_class_list(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_masks(tmp_path, [[[1, 0]]])
