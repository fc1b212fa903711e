import numpy as np
import pytest

from tests.cli.errors import get_error_message
from tests.support import save_png
from udaplugins.cli import main
from udaplugins.data import open_dataset
from udaplugins.inference.selection import _assign_clusters, _choose_member


@pytest.fixture
def photos(tmp_path):
    """Three groups of similar images, of different sizes."""
    rng = np.random.default_rng(0)
    for name, count in {"blue": 6, "green": 2, "red": 2}.items():
        color = 200 * (np.array(["blue", "green", "red"]) == name)
        for index in range(count):
            pixels = color + rng.integers(0, 20, (128, 160, 3))
            save_png(tmp_path / f"photos/{name}/{index}.png", pixels.astype(np.uint8))
    return tmp_path / "photos"


def test_select_writes_one_image_of_each_group(demo_run, photos, tmp_path):
    arguments = [demo_run / "model_final.pth", photos, "--count", 3, "--format", "cvat"]
    main(["select", *map(str, arguments), "--output", str(tmp_path / "out")])
    names = [record["name"] for record in open_dataset(str(tmp_path / "out")).records]
    assert [name.partition("/")[0] for name in names] == ["blue", "green", "red"]
    for name in names:
        assert (tmp_path / "out/images" / name).read_bytes() == (photos / name).read_bytes()


def test_select_reports_broken_image_and_continues(demo_run, photos, tmp_path):
    (photos / "broken.png").write_bytes(b"")
    arguments = demo_run / "model_final.pth", photos, "--count", 2, "--output", tmp_path / "out"
    assert "1 of the images failed: broken.png" in get_error_message("select", *arguments)
    assert len(open_dataset(str(tmp_path / "out")).records) == 2


def test_select_refuses_count_above_image_count(finished_run, photos, tmp_path):
    arguments = finished_run / "model_final.pth", photos, "--count", 11, "--output", tmp_path / "o"
    assert "only 10 images" in get_error_message("select", *arguments)


def test_assign_clusters_excludes_outlier():
    features = np.array([0, 1, 2, 3, 20, 21, 22, 23, 500.0])[:, None]
    clusters = _assign_clusters(features, 2)
    groups = {tuple(np.flatnonzero(clusters == index)) for index in range(2)}
    assert groups == {(0, 1, 2, 3), (4, 5, 6, 7)}


@pytest.mark.parametrize("seed", range(20))
def test_assign_clusters_leaves_no_cluster_empty(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 8))
    features = rng.standard_cauchy((count + rng.integers(1, 20), 2))
    assert set(_assign_clusters(features, count)) - {-1} == set(range(count))


def test_choose_member_takes_most_uncertain_typical_image():
    features = np.array([[0.0], [1], [2], [3], [20]])
    assert _choose_member(features, np.array([1, 1, 3, 2, 9])) == 2
