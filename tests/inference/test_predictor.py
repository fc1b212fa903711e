import numpy as np
import pytest
import torch
from PIL import Image

from udaplugins import Predictor
from udaplugins.utils import InputError

FP32 = ["MODEL.PRECISION", "fp32"]


@pytest.fixture(scope="module")
def predictor(demo_run):
    return Predictor(demo_run / "model_final.pth", FP32)


@pytest.fixture(scope="module")
def paths(scene_data):
    return sorted((scene_data["DATASETS.TARGET"] / "images").iterdir())


def assert_same_label(first, second):
    assert np.array_equal(first.segment_map, second.segment_map)
    assert first.segments == second.segments


def test_predictor_accepts_each_image_type(predictor, paths):
    image = Image.open(paths[0])
    array, expected = np.array(image), predictor.label(paths[0])
    tensor = torch.tensor(array).permute(2, 0, 1)
    rotated = image.transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[0x0112] = 6
    images = [str(paths[0]), image, image.convert("RGBA"), rotated, array, array / 255]
    images += [array.astype(np.uint16) * 257, tensor, tensor / 255, tensor.float()]
    for label in predictor.label(images):
        assert_same_label(label, expected)
    gray = array[..., 0]
    assert_same_label(predictor.label(gray), predictor.label(np.dstack([gray] * 3)))


@pytest.mark.parametrize(
    "image",
    [np.zeros((3, 128, 128), np.uint8), torch.full((3, 128, 128), -0.5), np.full((128, 128), 1.5)],
    ids=["channels first", "normalized", "above 1"],
)
def test_predictor_refuses_ambiguous_array(predictor, image):
    with pytest.raises(InputError, match="image array"):
        predictor(image)


def test_predictor_batches_images_of_equal_size(demo_run, predictor, paths):
    images = [predictor.read(path) for path in paths]
    images[3] = images[3][:120]
    batched, batch_sizes = (
        Predictor(demo_run / "model_final.pth", [*FP32, "TEST.BATCH_SIZE", 4]),
        [],
    )
    batched.model.backbone.register_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0])))
    results = batched(iter(images))
    assert batch_sizes == [3, 1, 1]
    for result, image in zip(results, images, strict=True):
        torch.testing.assert_close(
            result["sem_seg"], predictor(image)["sem_seg"], atol=1e-4, rtol=0
        )
        assert (result.label.segment_map == predictor.label(image).segment_map).mean() > 0.999
    assert len(batched.label(np.stack(images[:2]))) == 2 and batched([]) == []


def test_prediction_result_draws_and_saves_itself(predictor, paths, tmp_path):
    result = predictor(paths[0])
    assert result.keys() == {"sem_seg", "instances", "panoptic_seg"}
    result.save(tmp_path / "overlay.png")
    overlay = np.array(Image.open(tmp_path / "overlay.png"))
    assert np.array_equal(overlay, result.draw())
    segment = result.label.segments[result.label.segment_map[0, 0] - 1]
    expected = 0.6 * np.array(predictor.classes[segment.class_id].color)
    assert overlay[0, 0] == pytest.approx(expected + 0.4 * predictor.read(paths[0])[0, 0], abs=1)
