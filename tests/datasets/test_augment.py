import cv2
import numpy as np
import pytest
from PIL import Image

from arcray.core.errors import UserError
from arcray.datasets.augment import check_transforms, draw, load_augmented
from arcray.datasets.plan import image_seeds
from arcray.recipes.schema import Augment, Transform
from tests.datasets.photos import picture, save

STILL = {"flip": 0.0, "warp": 0.0, "cutout": 0.0}


@pytest.fixture
def photo(tmp_path):
    return save(picture(0, (160, 120)), tmp_path / "a.jpg", quality=95)


def step_by_step(image, choice, size):
    height, width = image.shape[:2]
    if choice.flip:
        image = cv2.flip(image, 1)
    if warp := choice.warp:
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), warp.angle, warp.scale)
        matrix[:, 2] += warp.shift_x * width, warp.shift_y * height
        image = cv2.warpAffine(image, matrix, (width, height))
    image = cv2.resize(image, (size, size))
    if choice.cutout:
        image[choice.cutout] = 0
    return image


@pytest.mark.parametrize(("name", "size", "tolerance"), [("a.png", 96, 1), ("a.jpg", 96, 3), ("a.jpg", 48, 3)])
def test_one_warp_equals_the_separate_steps(tmp_path, name, size, tolerance):
    path = save(picture(0, (200, 120)), tmp_path / name, quality=95)
    batch, _ = load_augmented([path] * 24, range(24), size, Augment())
    for seed, fast in enumerate(batch):
        slow = step_by_step(np.array(Image.open(path)), draw(np.random.default_rng(seed), size, Augment()), size)
        assert np.abs(fast.astype(int) - slow).mean() < tolerance


def test_draws_follow_the_settings():
    rng = np.random.default_rng(0)
    draws = [draw(rng, 50, Augment()) for _ in range(2000)]
    shares = np.mean([(one.flip, bool(one.warp), bool(one.cutout)) for one in draws], axis=0)
    np.testing.assert_allclose(shares, [0.5, 0.7, 0.5], atol=0.04)
    warps = np.array([list(vars(one.warp).values()) for one in draws if one.warp])
    np.testing.assert_allclose([warps.min(0), warps.max(0)], [[-10, 0.8, -0.2, -0.2], [10, 1.2, 0.2, 0.2]], rtol=0.02)
    spans = {(span.start, span.stop) for one in draws if one.cutout for span in one.cutout}
    assert spans == {(start, start + 20) for start in range(41)}


def test_an_image_depends_on_its_seed_alone(photo):
    augment = Augment(warp=1.0, transforms=[Transform(name="ColorJitter"), Transform(name="GaussNoise")])
    seeds = np.concatenate([image_seeds(0, "s", epoch, range(6)) for epoch in (0, 1)])
    batch, _ = load_augmented([photo] * 12, seeds, 32, augment)
    assert len({image.tobytes() for image in batch}) == 12
    for rank in (0, 1):
        assert np.array_equal(load_augmented([photo] * 6, seeds[rank::2], 32, augment)[0], batch[rank::2])


def test_listed_transforms_flip_their_own_coins(photo):
    augment = Augment(**STILL, transforms=[Transform(name="HorizontalFlip"), Transform(name="VerticalFlip")])
    assert len({image.tobytes() for image in load_augmented([photo] * 40, range(40), 16, augment)[0]}) == 4


def test_unreadable_slots_repeat_a_neighbour(photo):
    batch, reasons = load_augmented(["/absent.jpg", photo, photo, "/absent.jpg"], range(4), 16, Augment())
    assert reasons == ["missing", None, None, "missing"]
    assert batch[1].any() and np.array_equal(batch[[0, 3]], batch[[1, 2]])
    assert load_augmented(["/absent.jpg"], [0], 16, Augment())[1] == ["missing"]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("ColourJitter", {}, "Did you mean 'ColorJitter'"),
        ("ImageCompression", {"quality_lower": 50}, "no argument 'quality_lower'. Did you mean 'quality_range'"),
        ("ColorJitter", {"p": 7}, "cannot take .*less than or equal to 1"),
        ("Resize", {}, "Resize cannot take"),
        ("Resize", {"height": 224, "width": 224, "p": 0.01}, r"into uint8 \(224, 224, 3\)"),
        ("Normalize", {}, "into float32"),
        ("RandomCrop", {"height": 999, "width": 999}, "RandomCrop fails"),
    ],
)
def test_bad_transforms(name, args, message):
    with pytest.raises(UserError, match=message):
        check_transforms(Augment(transforms=[Transform(name=name, args=args)]))


def test_a_crop_to_the_stages_own_size_is_allowed(photo):
    augment = Augment(**STILL, transforms=[Transform(name="RandomResizedCrop", args={"size": [32, 32]})])
    check_transforms(augment, [32])
    batch, _ = load_augmented([photo] * 2, range(2), 32, augment)
    assert not np.array_equal(*batch)
