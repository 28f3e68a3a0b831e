import numpy as np
import pytest
from support.pictures import assert_share, assert_uniform

from dataservice import Dataset, image
from dataservice.errors import InvalidArgument

LABELS = np.arange(5)
IMAGES = np.random.default_rng(0).integers(0, 256, (5, 12, 20, 3), np.uint8)


def own_shares(mixer, count):
    rng = np.random.default_rng(0)
    return np.array([mixer(IMAGES[:2], LABELS[:2], rng)[1][0, 0] for _ in range(count)])


def assert_labels_are_mixed_with_the_previous(labels):
    share = labels[0, 0]
    assert labels.dtype == np.float32
    np.testing.assert_allclose(labels, share * np.eye(5) + (1 - share) * np.roll(np.eye(5), 1, 0), atol=1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.uint8, 0.5001), (np.float32, 1e-4), (np.float16, 0.07)])
def test_mixup_blends_images_and_labels_alike_and_keeps_the_dtype(dtype, tolerance):
    images, labels = image.MixUp(num_classes=5)(IMAGES.astype(dtype), LABELS, rng=np.random.default_rng(1))
    share = float(labels[0, 0])
    assert images.dtype == dtype
    np.testing.assert_allclose(images, share * IMAGES + (1 - share) * np.roll(IMAGES, 1, 0), rtol=0, atol=tolerance)
    assert_labels_are_mixed_with_the_previous(labels)


@pytest.mark.parametrize(
    ("shape", "spatial_axes"),
    [((12, 20, 3), (0, 1)), ((3, 12, 20), (1, 2)), ((2, 12, 20, 1), (1, 2)), ((3, 8, 12, 20), (2, 3))],
)
def test_cutmix_pastes_one_rectangle_through_all_channels_and_weighs_labels_by_its_area(shape, spatial_axes):
    batch = np.stack([np.full(shape, label, np.uint8) for label in LABELS])
    rng = np.random.default_rng(0)
    for _ in range(30):
        images, labels = image.CutMix(num_classes=5)((batch, LABELS), rng)
        pasted = np.moveaxis(images[0] != 0, spatial_axes, (-2, -1)).reshape(-1, 12, 20)
        assert (pasted == np.outer(pasted[0].any(1), pasted[0].any(0))).all()
        np.testing.assert_array_equal(images, np.where(images[0] != 0, np.roll(batch, 1, 0), batch))
        assert labels[0, 0] == pytest.approx(1 - pasted.mean())
        assert_labels_are_mixed_with_the_previous(labels)


def test_the_shares_have_the_distributions_that_torchvision_gave():
    assert_uniform(own_shares(image.MixUp(num_classes=5), 1500), 0, 1)
    assert own_shares(image.MixUp(alpha=0.2, num_classes=5), 1500).var() == pytest.approx(1 / (4 * 1.4), abs=0.01)
    shares = own_shares(image.CutMix(num_classes=5), 1500)
    assert (shares.mean(), shares.std()) == pytest.approx((0.728, 0.173), abs=0.015)  # of 20,000 draws


def test_a_dict_keeps_its_other_fields_and_all_its_views_are_mixed():
    batch = {"left": IMAGES, "right": IMAGES.copy(), "label": np.eye(5, dtype=np.float32), "id": LABELS, "name": ["a"]}
    mixed = image.MixUp()(batch, np.random.default_rng(0))
    assert (mixed["left"] == mixed["right"]).all()
    assert (mixed["left"] != IMAGES).any()
    assert mixed["id"] is LABELS
    assert mixed["name"] == ["a"]
    assert_labels_are_mixed_with_the_previous(mixed["label"])


def test_labels_getter_picks_the_labels():
    mixed = image.CutMix(num_classes=5, labels_getter=lambda batch: batch["y"])({"x": IMAGES, "y": LABELS})
    assert_labels_are_mixed_with_the_previous(mixed["y"])


def test_a_random_choice_of_both_is_a_step_after_batch():
    mix = image.RandomChoice([image.MixUp(num_classes=5), image.CutMix(num_classes=5)], p=[1, 3])
    black_and_white = np.stack([np.full((12, 20, 3), value, np.float32) for value in (0, 1)])
    batches = Dataset.from_arrays((black_and_white, LABELS[:2])).repeat(400).batch(2).random_map(mix)
    assert_share([((images > 0) & (images < 1)).any() for images, _ in batches], 0.25)


@pytest.mark.parametrize("kind", [image.MixUp, image.CutMix])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_tensors_give_tensors_with_the_same_bits(kind, dtype):
    torch = pytest.importorskip("torch")
    arrays = [IMAGES.transpose(0, 3, 1, 2).astype(dtype), LABELS]
    expected = kind(num_classes=5)(arrays, np.random.default_rng(3))
    mixed = kind(num_classes=5)(*map(torch.from_numpy, arrays), rng=np.random.default_rng(3))
    for tensor, array in zip(mixed, expected, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: image.MixUp(alpha=0), "alpha must be positive"),
        (lambda: image.MixUp()(IMAGES, LABELS), "needs num_classes"),
        (lambda: image.MixUp(num_classes=4)(IMAGES, LABELS), "the label 4, but num_classes is 4"),
        (lambda: image.MixUp(num_classes=5)(IMAGES, LABELS - 1), "the label -1"),
        (lambda: image.MixUp(num_classes=5)(IMAGES, LABELS / 2), "needs integers"),
        (lambda: image.MixUp(num_classes=5)(IMAGES, LABELS[:, None]), r"not \(5, 1\)"),
        (lambda: image.MixUp(num_classes=5)(IMAGES, LABELS[:4]), "5 images, but 4 labels"),
        (lambda: image.MixUp(num_classes=5)(IMAGES[0], 1), r"after batch\(\)"),
        (lambda: image.MixUp(num_classes=5)(IMAGES[..., 0], LABELS), "found no images"),
        (lambda: image.CutMix(num_classes=5)(np.zeros((5, 9, 9, 9)), LABELS), "Pass channels_first"),
        (lambda: image.Compose([image.RandomChoice([image.MixUp()])])(IMAGES[0]), r"after batch\(\)"),
    ],
)
def test_a_mistake_is_refused(make, words):
    with pytest.raises(InvalidArgument, match=words):
        make()
