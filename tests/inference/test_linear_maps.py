import numpy as np
import pytest

from arcray.core.errors import UserError
from arcray.inference.alignment import least_squares, procrustes
from arcray.inference.reduction import group_average, pca, random_projection

VECTORS = np.random.default_rng(0).standard_normal((200, 6))


@pytest.mark.parametrize(("width", "entries", "expected"), [(6, None, [1, 4]), (6, 2, [0.5, 3.5]), (5, None, [1, 3.5])])
def test_group_average(width, entries, expected):
    assert group_average(width, 2, entries).matrix @ np.arange(width) == pytest.approx(expected)


def test_random_projection_is_seeded_and_orthonormal():
    first, again, other = (random_projection(32, 8, seed).matrix for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)
    np.testing.assert_allclose(first @ first.T, np.eye(8), atol=1e-6)


def test_pca_centres_and_keeps_the_widest_directions():
    vectors = VECTORS * [1, 1, 100, 1, 20, 1] + 7
    matrix, bias = pca(vectors, 2)
    np.testing.assert_allclose(np.abs(matrix), np.eye(6)[[2, 4]], atol=0.05)
    np.testing.assert_allclose((vectors @ matrix.T + bias).mean(0), 0, atol=1e-4)


@pytest.mark.parametrize("fit", [procrustes, least_squares])
def test_alignment_recovers_a_rotation(fit):
    rotation = random_projection(6, 6, seed=3).matrix
    np.testing.assert_allclose(fit(VECTORS, VECTORS @ rotation.T).matrix, rotation, atol=1e-5)


def test_only_least_squares_stretches():
    stretch = np.random.default_rng(1).standard_normal((4, 6))
    np.testing.assert_allclose(least_squares(VECTORS, VECTORS @ stretch.T).matrix, stretch, atol=1e-5)
    rigid = procrustes(VECTORS, VECTORS @ stretch.T).matrix
    np.testing.assert_allclose(rigid @ rigid.T, np.eye(4), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (group_average, (32, 64), "Cannot reduce 32"),
        (group_average, (768, 64, 13), "1 to 12"),
        (pca, (VECTORS[:4], 4), "more than 4 images"),
        (procrustes, (VECTORS, VECTORS[:9]), "same images"),
        (least_squares, (VECTORS[:5], VECTORS[:5]), "cannot align 6"),
    ],
)
def test_refusals(function, arguments, message):
    with pytest.raises(UserError, match=message):
        function(*arguments)
