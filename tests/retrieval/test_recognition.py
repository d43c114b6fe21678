import numpy as np
import pytest

from arcray.retrieval.recognition import NonLandmarks, gaussian_curves, predict
from arcray.retrieval.search import Labelled, Searcher
from arcray.retrieval.shard import LocalShards
from arcray.retrieval.vectors import ArrayVectors
from tests.retrieval.cases import best, tally, unit


def top_mean(cosines, k):
    return np.sort(cosines)[..., -k:].mean(axis=-1)


@pytest.mark.parametrize("members", [(), (5, 7)])
@pytest.mark.parametrize("train_count", [5, 60])
@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("gaussian", [False, True])
def test_prediction_follows_the_dense_formula(members, train_count, penalty, gaussian):
    rng = np.random.default_rng(0)
    queries, train, junk = (unit(rng.normal(size=(count, 12))) for count in (30, train_count, 15))
    labels = rng.integers(4, size=train_count)
    junk[3] = queries[0]
    # Query 1 shares an id with a non-landmark but is another photo.
    same_id = np.array([3, 4] + [-1] * 28)

    rows, values = [], []
    for columns in np.split(np.arange(12), members[:1]):
        q, t, z = (unit(each[:, columns]) for each in (queries, train, junk))
        if gaussian:
            curves = gaussian_curves(ArrayVectors(q))
            q, t, z = (unit(np.stack([np.interp(e[:, d], *c) for d, c in enumerate(curves)], 1)) for e in (q, t, z))
        scores = np.clip(q @ t.T, 0, 1) - penalty * top_mean(t @ z.T, 5)
        rows.append(best(scores, 3))
        values.append(np.take_along_axis(scores, rows[-1], 1))
    winners, confidence = map(np.array, zip(*map(tally, labels[np.hstack(rows)], np.hstack(values)), strict=True))
    to_junk = queries @ junk.T
    to_junk[0, 3] = -np.inf

    votes = predict(
        Searcher(LocalShards(2)),
        ArrayVectors(queries),
        Labelled(ArrayVectors(train), labels),
        NonLandmarks(ArrayVectors(junk), same_id) if penalty else None,
        members=members,
        quantile_transform=gaussian,
    )
    np.testing.assert_array_equal(votes.labels, winners)
    np.testing.assert_allclose(votes.confidence, confidence - penalty * top_mean(to_junk, 10), atol=1e-4)


def test_a_training_photo_does_not_vote_for_itself():
    photos = ArrayVectors(np.array([[1, 0], [1, 0.1], [0, 1]]))
    votes = predict(Searcher(LocalShards()), photos, Labelled(photos, np.array([0, 1, 2])))
    assert votes.labels.tolist() == [1, 0, 1]


def test_curves_make_a_skewed_dimension_gaussian_and_a_constant_one_zero():
    vectors = unit(np.random.default_rng(0).exponential(size=(3000, 4)) * [1, 1, 1, 0])
    curves = gaussian_curves(ArrayVectors(vectors))
    mapped = np.interp(vectors[:, 0], *curves[0])
    np.testing.assert_allclose(np.quantile(mapped, [0.025, 0.5, 0.841]), [-1.96, 0, 1], atol=0.02)
    assert np.interp(0, *curves[3]) == pytest.approx(0, abs=1e-9)
