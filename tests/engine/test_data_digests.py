"""The checks on datasets that are too large to read before training."""

import shutil

import pytest
import torch

from udaplugins.data import RunDatasets, open_dataset, open_images
from udaplugins.engine import data_digests
from udaplugins.utils import InputError


@pytest.fixture(autouse=True)
def limit_scanned_records(monkeypatch):
    monkeypatch.setattr(data_digests, "MAX_SCANNED_RECORDS", 2)


def test_training_digests_sample_large_dataset_independently_of_names(scene_data, tmp_path):
    def compute_digests(directory):
        datasets = RunDatasets(targets=[open_images(str(directory))])
        return data_digests.compute_training_digests(datasets, None)["targets"].sort().values

    images = scene_data["DATASETS.TRAIN"] / "images"
    for index, path in enumerate(sorted(images.iterdir(), reverse=True)):
        shutil.copyfile(path, tmp_path / f"renamed_{index}.png")
    assert len(compute_digests(images)) == 2
    assert torch.equal(compute_digests(tmp_path), compute_digests(images))


@pytest.mark.parametrize("index", range(6))
def test_check_test_overlap_finds_any_image_of_large_dataset(scene_data, tmp_path, index):
    source, directory = scene_data["DATASETS.TRAIN"], tmp_path / "test"
    shutil.copytree(scene_data["DATASETS.TEST"], directory)
    shutil.copyfile(source / f"images/{index:04d}.png", directory / "images/0001.png")
    large, test_set = open_dataset(str(source)), open_dataset(str(directory))

    def check_overlap(datasets):
        digests = data_digests.compute_training_digests(datasets, None)
        digests = data_digests.add_overlap_candidates(digests, datasets)
        return data_digests.check_test_overlap(test_set, "test", digests)

    with pytest.raises(InputError, match="1 of the 2 test images"):
        check_overlap(RunDatasets([large], tests=[test_set]))
    (note,) = check_overlap(RunDatasets(targets=[open_images(str(source))], tests=[test_set]))
    assert "1 of the 2 images" in note
