import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from arcray.datasets.corpus import StageData
from arcray.datasets.plan import EpochPlan, Layout, image_seeds


def plan_of(passes, batch=10, workers=1, worker_batch=None, seed=0, stage="s"):
    rows = 3 * np.arange(len(passes))
    data = StageData(rows, rows % 2, pa.array(["a", "b"]), np.bincount(rows % 2), np.array(passes, dtype=float))
    return EpochPlan(data, Layout.of(batch, workers, worker_batch), seed, stage)


def images(plan, start, stop):
    """The (row, seed) of every real image in these steps, over all workers."""
    taken = [plan.take(start, stop, rank) for rank in range(plan.layout.workers)]
    return [pair for s in taken for pair in zip(s.rows[s.targets >= 0], s.seeds[s.targets >= 0], strict=True)]


def epoch(plan, number):
    return images(plan, number * plan.steps_per_epoch, (number + 1) * plan.steps_per_epoch)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [((64, 1, None), (1, 64)), ((64, 3, None), (1, 22)), ((64, 3, 8), (3, 8)), ((2, 3, 8), (1, 1))],
)
def test_layout(asked, expected):
    layout = Layout.of(*asked)
    assert (layout.accumulation, layout.share) == expected


def test_each_image_comes_once_an_epoch_in_a_new_order_with_a_new_seed():
    plan = plan_of([1] * 41)
    assert (plan.images_per_epoch, plan.steps_per_epoch) == (41, 5)
    first, second = (np.array(epoch(plan, number), dtype=np.uint64).T for number in (0, 1))
    assert sorted(first[0]) == sorted(second[0]) == list(plan.data.rows)
    assert list(first[0]) != list(second[0]) and len({*first[1], *second[1]}) == 82
    assert np.array_equal(second[1], image_seeds(0, "s", 1, second[0]))
    for other in (plan_of([1] * 41, seed=1), plan_of([1] * 41, stage="t")):
        assert [row for row, _ in epoch(other, 0)] != list(first[0])


@pytest.mark.parametrize(("workers", "worker_batch"), [(2, None), (3, None), (1, 4), (3, 2)])
def test_global_batches_do_not_depend_on_the_layout(workers, worker_batch):
    one, many = plan_of([1] * 41), plan_of([1] * 41, workers=workers, worker_batch=worker_batch)
    for step in range(11):
        assert sorted(images(many, step, step + 1)) == sorted(images(one, step, step + 1))
        assert len(images(many, step, step + 1)) == min(
            many.layout.batch_size, 41 - step % many.steps_per_epoch * many.layout.batch_size
        )


def test_a_range_across_epochs_equals_its_steps_and_pads_with_varied_photos():
    plan = plan_of([1] * 41, workers=2, worker_batch=3)
    whole = plan.take(3, 12, 1)
    for name in ("rows", "targets", "epochs", "seeds"):
        steps = [getattr(plan.take(step, step + 1, 1), name) for step in range(3, 12)]
        assert np.array_equal(getattr(whole, name), np.concatenate(steps))
    assert whole.epochs.tolist() == [0] * 12 + [1] * 30 + [2] * 12
    real = whole.targets >= 0
    assert np.array_equal(whole.targets[real], whole.rows[real] % 2)
    assert all(len(set(rows)) == 3 for rows in whole.rows.reshape(-1, 3))


def test_weights_repeat_sets_and_draw_fractions_afresh():
    plan = plan_of([2] * 10 + [0.25] * 40 + [1.5] * 10 + [0.01] * 5)
    assert plan.images_per_epoch == 20 + 10 + 15 + 1
    drawn = []
    for number in (0, 1):
        pairs = epoch(plan, number)
        counts = Counter(row // 3 for row, _ in pairs)
        assert [counts[row] for row in range(10)] == [2] * 10
        assert sorted(counts[row] for row in range(10, 50)) == [0] * 30 + [1] * 10
        assert sorted(counts[row] for row in range(50, 60)) == [1] * 5 + [2] * 5
        assert len({seed for _, seed in pairs}) == plan.images_per_epoch
        drawn.append({row for row in counts if 10 <= row < 50})
    assert drawn[0] != drawn[1]


def test_pickled_copies_share_the_shuffle(monkeypatch):
    plan = plan_of([1] * 30)
    expected = plan.take(0, 2, 0).rows
    monkeypatch.delattr(EpochPlan, "_shuffle")
    assert np.array_equal(pickle.loads(pickle.dumps(plan)).take(0, 2, 0).rows, expected)
