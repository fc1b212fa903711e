import colorsys

import cv2
import numpy as np
import pytest
import torch

from udaplugins.uda import ColorMatching, augmentations
from udaplugins.uda.mixers import LabeledImages, sample_class_mix_mask
from udaplugins.uda.objectives.feature_distance import compute_masked_distance
from udaplugins.uda.pseudo_labels import PseudoLabeler
from udaplugins.utils import InputError


def test_class_mix_pastes_half_of_each_images_own_classes():
    labels = torch.tensor([[[0, 0, 3, 7, 255, 9]], [[1, 1, 1, 2, 2, 2]], [[4, 4, 4, 4, 4, 4]]])
    ever_pasted = set()
    for seed in range(30):
        mask = sample_class_mix_mask(labels, 255, np.random.default_rng(seed))
        pasted = [set(image[chosen].tolist()) for image, chosen in zip(labels, mask, strict=True)]
        assert [len(values) for values in pasted] == [3, 1, 1]
        assert not pasted[0] & set(labels[0][~mask[0]].tolist())
        ever_pasted |= pasted[0]
    assert ever_pasted == {0, 3, 7, 9, 255}


@pytest.fixture
def image():
    pixels = torch.rand(3, 12, 14, generator=torch.Generator().manual_seed(0))
    pixels[:, 0, :3] = torch.tensor([0, 0.5, 1])  # Black, gray and white have no hue.
    return pixels


@pytest.mark.parametrize("amount", [-0.2, 0.13])
@pytest.mark.parametrize(
    ("jitter", "in_hsv"),
    [
        (augmentations.scale_saturation, lambda h, s, v, a: (h, min(s * (1 + a), 1), v)),
        (augmentations.shift_hue, lambda h, s, v, a: ((h + a) % 1, s, v)),
    ],
)
def test_saturation_and_hue_jitter_match_hsv(image, amount, jitter, in_hsv):
    pixels = image.flatten(1).T.tolist()
    expected = [colorsys.hsv_to_rgb(*in_hsv(*colorsys.rgb_to_hsv(*p), amount)) for p in pixels]
    torch.testing.assert_close(jitter(image, amount).flatten(1).T, torch.tensor(expected))


def test_brightness_adds_and_contrast_scales_about_zero():
    pixels = torch.tensor([0, 0.5, 0.9])
    assert augmentations.shift_brightness(pixels, 0.2).tolist() == pytest.approx([0.2, 0.7, 1])
    assert augmentations.scale_contrast(pixels, 0.2).tolist() == pytest.approx([0, 0.6, 1])


@pytest.mark.parametrize("sigma", [0.15, 1.15])
def test_blur_image_matches_official_51_tap_kernel(sigma):
    image = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = cv2.GaussianBlur(image.permute(1, 2, 0).numpy(), (51, 51), sigma)
    assert (
        np.abs(augmentations.blur_image(image, sigma).permute(1, 2, 0).numpy() - expected).max()
        < 1e-4
    )


def test_jitter_samples_probability_per_batch_and_strength_per_image(image):
    augmentation, batch = (
        augmentations.PhotometricAugmentation(0.8, 0.2, 0),
        torch.stack([image, image]),
    )
    results = [
        augmentation(LabeledImages(255 * batch, None), np.random.default_rng(seed)).images / 255
        for seed in range(200)
    ]
    changed = [result for result in results if not torch.allclose(result, batch)]
    assert len(changed) == pytest.approx(160, abs=15)
    for first, second in changed:
        pairs = (first, second), (first, image), (second, image)
        assert not any(torch.allclose(*pair) for pair in pairs)


def test_pseudo_labeler_excludes_padding():
    logits = torch.zeros(1, 2, 4, 4)
    logits[0, 1, 0, :2] = logits[0, 1, 3] = 9
    pseudo, _ = PseudoLabeler(ignore_bottom=1)(logits, [(2, 2)])
    assert pseudo.weights[0].tolist() == [[0.5, 0.5, 0, 0]] + [[0] * 4] * 3


def test_pseudo_labeler_refuses_to_ignore_every_row():
    with pytest.raises(InputError, match="IGNORE_BOTTOM"):
        PseudoLabeler(ignore_top=15, ignore_bottom=120)(torch.zeros(1, 2, 128, 8), [(128, 8)])


@pytest.mark.parametrize("selected", [False, True])
def test_feature_distance_is_zero_for_equal_features(selected):
    features = torch.ones(1, 4, 2, 2, requires_grad=True)
    loss = compute_masked_distance(
        features, torch.ones(1, 4, 2, 2), torch.full((1, 2, 2), selected)
    )
    loss.backward()
    assert loss == 0 and not features.grad.any()


def test_color_matching_keeps_the_order_of_values_and_the_labels():
    ramp = torch.arange(200, dtype=torch.uint8).expand(3, 4, -1)
    colors = torch.tensor([0, 50, 100], dtype=torch.uint8).view(3, 1, 1)
    source, target = {"image": ramp, "sem_seg": object()}, {"image": ramp.flip(2) // 2 + colors}
    rng = np.random.default_rng(0)
    (matched,) = ColorMatching(probability=1).restyled([source], [target], rng)
    torch.testing.assert_close(matched["image"], ramp // 2 + colors, atol=1, rtol=0)
    assert matched["sem_seg"] is source["sem_seg"]
    assert ColorMatching(probability=0).restyled([source], [target], rng)[0] is source
