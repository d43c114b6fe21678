import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from arcray.core.errors import UserError
from arcray.retrieval.bootstrap import interval
from arcray.retrieval.ranking import Ranking
from arcray.retrieval.results_writer import results_writer
from arcray.retrieval.scoring import per_query, score, score_ranking
from arcray.retrieval.truth import read_truth, truth_by_label, write_truth

SOLUTION = "id,images,Usage\nq1,a b c,Public\nq2,d,Private\nq3,e,Private\nq4,None,Ignored\n"
RESULTS = "id,images\nq2,x y d \n\nq1,a x a b\nq4,a\n"
LANDMARKS = "id,landmarks,Usage\nt1,7,Public\nt2,,Public\nt3,4 5,Public\nt4,9,Public\n"


@pytest.fixture
def files(tmp_path):
    def write(results, truth):
        (tmp_path / "results.csv").write_text(results)
        (tmp_path / "truth.csv").write_text(truth)
        return tmp_path / "results.csv", tmp_path / "truth.csv"

    return write


def test_map_worked_example(files):
    scores = score(*files(RESULTS, SOLUTION))
    assert scores["map@100"] == pytest.approx(5 / 18)
    assert (scores["recall@1"], scores["recall@5"]) == pytest.approx((1 / 3, 2 / 3))
    assert (scores["public"]["map@100"], scores["private"]["map@100"]) == pytest.approx((1 / 2, 1 / 6))
    assert (scores["queries"], scores["unanswered"], scores["ignored"]) == (3, 1, 1)
    np.testing.assert_allclose(per_query(*files(RESULTS, SOLUTION), "mAP@100"), [1 / 2, 1 / 3, 0])


def test_map_divides_by_k_when_more_are_relevant(files):
    assert score(*files("id,images\nq1,a x b\n", "id,images\nq1,a b c\n"), "map@2")["map@2"] == 0.5


def test_ids_spelt_another_way_are_pointed_out(files, capsys):
    assert score(*files("id,images\nq1,a.jpg b.jpg\n", SOLUTION))["map@100"] == 0
    assert "'a.jpg'" in capsys.readouterr().err


def test_modified_precision_worked_example(files):
    paths = files("id,images\nq1,a x b\nq2,a b x c d\n", "id,images\nq1,a b\nq2,a b c d e f g\n")
    assert score(*paths, "mp@5")["mp@5"] == pytest.approx(0.65)


def test_gap_worked_example(files):
    assert score(*files("id,landmarks\nt3,5 0.8\nt2,3 0.8\nt1,7 0.9\n", LANDMARKS))["gap"] == pytest.approx(5 / 9)
    assert score(*files("id,landmarks\nt3,5 0.8\nt2,\nt1,7 0.9\n", LANDMARKS))["gap"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_by_label_in_memory_and_through_files(tmp_path, suffix):
    ids = pa.array(["007", 'b,"1"', "NA", "alone", "unlabelled", "unreadable"])
    images = pa.table({"id": ids, "label": ["x", "x", "x", "y", None, "x"]})
    truth = truth_by_label(images, images, same_set=True)
    rows = np.array([[1, 2], [1, 0], [3, 4], [0, 1], [0, 1]])
    ranking = Ranking(rows, np.zeros(rows.shape, np.float32))
    scores = score_ranking(ranking, ids[:5], ids[:5], truth)
    assert scores["map@100"] == pytest.approx((2 / 3 + 1 / 6 + 0 + 0) / 4)
    assert (scores["queries"], scores["no_match"], scores["unanswered"]) == (4, 2, 1)

    write_truth(truth, tmp_path / "truth.parquet")
    with results_writer(tmp_path / f"results{suffix}", ids[:5], ids[:5], ["unreadable"]) as write:
        write(Ranking(rows[:2], ranking.scores[:2]))
        write(Ranking(rows[2:], ranking.scores[2:]))
    assert score(tmp_path / f"results{suffix}", tmp_path / "truth.parquet") == scores


def test_a_stored_solution_scores_the_same(files, tmp_path):
    results, solution = files(RESULTS, SOLUTION)
    write_truth(read_truth(solution), tmp_path / "truth.parquet")
    assert score(results, tmp_path / "truth.parquet") == score(results, solution)


@pytest.mark.parametrize(
    ("results", "truth", "metric", "message"),
    [
        ("id,images\nq9,a\n", SOLUTION, None, "'q9', which the truth does not list"),
        ("id,images\nq1,a\nq1,b\n", SOLUTION, None, "repeats the id 'q1'"),
        (SOLUTION, RESULTS, None, "results first"),
        (RESULTS, "id,images,Usage\nq1,a,Test\n", None, "Usage of 'q1' is 'Test'"),
        (RESULTS, "id,images,Split\nq1,a,Ignored\n", None, "Usage"),
        (RESULTS, "id,images,Usage\nq1,None,Public\n", None, "no image for 'q1'"),
        (RESULTS, "id,images,Usage\nq1,None,Ignored\n", None, "nothing to score"),
        (RESULTS, "id,label\nq1,x\n", None, "not a truth file"),
        (RESULTS, LANDMARKS, None, "truth is for recognition"),
        (RESULTS, SOLUTION, "gap", "does not apply"),
        (RESULTS, SOLUTION, "map@0", "Unknown metric"),
        ("id,landmarks\nt1,7 1\n", "id,landmarks\nt1,7.0\n", None, "landmark '7.0'"),
        ("id,landmarks\nt1,7\n", LANDMARKS, None, "one label and its confidence"),
        ("id,landmarks\nt1,7 0.9 8 0.1\n", LANDMARKS, None, "one label and its confidence"),
        ("id,landmarks\nt1,7 nan\n", LANDMARKS, None, "confidence of 't1' is 'nan'"),
    ],
)
def test_mistakes_are_named(files, results, truth, metric, message):
    with pytest.raises(UserError, match=message):
        score(*files(results, truth), metric)


@pytest.mark.parametrize("ranks", [[0, 1], [1, 1], [1, 3]])
def test_ranks_must_run_from_one(files, tmp_path, ranks):
    pq.write_table(pa.table({"query_id": ["q1", "q1"], "rank": ranks, "id": ["a", "b"]}), tmp_path / "r.parquet")
    with pytest.raises(UserError, match="ranks of query 'q1'"):
        score(tmp_path / "r.parquet", files(RESULTS, SOLUTION)[1])


def test_bootstrap_matches_the_normal_interval():
    values = np.random.default_rng(0).normal(size=400)
    half = 1.96 * values.std() / 20
    assert interval(values, 1) == pytest.approx((values.mean() - half, values.mean() + half), abs=0.01)


def test_scoring_imports_nothing_heavy():
    code = "import sys, arcray.retrieval.scoring; print({'faiss', 'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
