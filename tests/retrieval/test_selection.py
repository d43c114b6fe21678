import json

import numpy as np
import pyarrow as pa
import pytest

from arcray.retrieval.selection import choose_rerank, validation_scores


def test_scores_by_group_leave_out_lone_photos():
    angles = np.array([0.0, 0.1, 1.0, 1.5, 1.2])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    unseen = np.array([False, False, True, True, True])
    scores = validation_scores(vectors, pa.array(list("aabbc")), unseen, pa.array(list("xxyyy")))
    assert (scores["map@100"], scores["recall@1"], scores["mp@5"]) == (0.75, 0.5, 0.5)
    assert (scores["map@100/seen"], scores["map@100/unseen"], scores["map@100/domain/y"]) == (1, 0.5, 0.5)
    assert validation_scores(vectors, np.arange(5), unseen) == {}


def photos(unseen_class):
    """Four known classes with two looks each, which only labels can join, and one new class."""
    rng = np.random.default_rng(0)
    looks = np.repeat(np.arange(8), 6)
    new = np.eye(10)[[8] * 12] + 0.3 * np.eye(10)[0]
    if unseen_class == "scattered":
        new = 0.7 * np.eye(10)[[8] * 12] + 0.6 * np.eye(10)[np.arange(12) % 4 * 2]
    vectors = np.vstack([np.eye(10)[looks], new]) + rng.normal(0, 0.02, (60, 10))
    labels = np.concatenate([looks // 2, np.full(12, 9)])
    unseen = labels == (-1 if unseen_class == "unmarked" else 9)
    return vectors, labels, unseen, np.eye(10)[looks] + np.eye(10)[9], looks // 2


@pytest.mark.parametrize(
    ("unseen_class", "rerank", "reason"),
    [("compact", "soft", "spares"), ("scattered", "none", "held-out classes by"), ("unmarked", "none", "No whole")],
)
def test_soft_needs_a_gain_that_new_classes_do_not_pay_for(unseen_class, rerank, reason):
    choice = json.loads(json.dumps(choose_rerank(*photos(unseen_class))))
    assert choice["gain"]["low"] > 0
    assert choice["rerank"] == rerank
    assert reason in choice["reason"]


def test_no_gain_means_no_reranking():
    vectors, labels = np.eye(3)[[0, 0, 1, 1, 2, 2]], np.array([0, 0, 1, 1, 2, 2])
    choice = choose_rerank(vectors, labels, labels == 2, vectors[:4], labels[:4])
    assert choice["rerank"] == "none"
    assert "no clear gain" in choice["reason"]
