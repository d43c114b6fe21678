import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from arcray.core import remote
from arcray.core.errors import ArcrayError, UserError
from arcray.retrieval.embeddings import open_embeddings, open_together
from arcray.retrieval.embeddings_writer import EmbeddingsWriter
from tests.retrieval.cases import embeddings_folder, unit

IDS = [f"photo{row}" for row in range(10)]
VECTORS = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)


def writer(folder, model="model", inputs="inputs", replace=False):
    return EmbeddingsWriter(
        folder, pa.table({"id": IDS, "label": list("ababababab")}), model=model, inputs=inputs, dim=4, replace=replace
    )


def add(to, rows):
    to.add(np.array(rows), VECTORS[rows], ["truncated" if row == 4 else None for row in rows])


def test_an_interrupted_job_resumes_and_keeps_the_input_order(tmp_path):
    with pytest.raises(KeyboardInterrupt), writer(tmp_path) as first:
        add(first, [8, 9, 4])
        add(first, [1])
        raise KeyboardInterrupt
    with pytest.raises(UserError, match="unfinished"):
        open_embeddings(tmp_path)
    with writer(tmp_path) as second:
        assert second.pending.tolist() == [0, 2, 3, 5, 6, 7]
        add(second, [7, 6, 5, 3, 2, 0])
        done = second.finish()
    assert done.ids.to_pylist() == pq.read_table(tmp_path)["id"].to_pylist() == IDS[:4] + IDS[5:]
    assert done.skipped.to_pylist() == [{"id": "photo4", "reason": "truncated"}]
    np.testing.assert_allclose(done.read(2, 8), unit(VECTORS[[2, 3, 5, 6, 7, 8]]), atol=1e-6)


def test_parts_appear_before_the_job_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("arcray.retrieval.embeddings_writer._FLUSH_SECONDS", 0)
    with writer(tmp_path) as running:
        add(running, [0, 1])
        assert pq.read_table(tmp_path)["id"].to_pylist() == IDS[:2]


@pytest.mark.parametrize("change", [{"model": "other"}, {"inputs": "other"}])
def test_a_finished_folder_is_left_alone_unless_its_fingerprints_change(tmp_path, change, capsys):
    with writer(tmp_path) as first:
        add(first, list(range(10)))
        first.finish()
    before = {file: file.stat().st_ino for file in tmp_path.glob("[!.]*")}
    with writer(tmp_path) as again:
        assert len(again.pending) == 0
        again.finish()
    with pytest.raises(UserError, match="holds embeddings from another"), writer(tmp_path, **change):
        pass
    assert {file: file.stat().st_ino for file in tmp_path.glob("[!.]*")} == before
    with writer(tmp_path, **change, replace=True) as changed:
        assert len(changed.pending) == 10
        assert {file: file.stat().st_ino for file in tmp_path.glob("[!.]*")} == before
        changed.add(changed.pending, -VECTORS, [None] * 10)
        np.testing.assert_allclose(changed.finish().read(), -unit(VECTORS), atol=1e-6)
    assert "replacing" in capsys.readouterr().err


def test_missing_and_repeated_rows_are_caught(tmp_path):
    with writer(tmp_path) as running:
        add(running, list(range(9)))
        with pytest.raises(ArcrayError, match="twice"):
            add(running, [3])
        with pytest.raises(ArcrayError, match="photo9"):
            running.finish()


def test_unusable_vectors_are_listed_safely(tmp_path):
    folder = embeddings_folder(tmp_path / "set", np.array([[1, 0], [0, 0], [np.nan, 1]]), ids=["a", "=1+1", "c"])
    assert open_embeddings(folder).skipped["id"].to_pylist() == ["=1+1", "c"]
    assert (folder / "_skipped.csv").read_text().splitlines()[1].startswith("'=1+1,")
    with pytest.raises(UserError, match="None of the 1 images"):
        embeddings_folder(tmp_path / "blank", np.zeros((1, 2)))


def test_a_lost_part_is_noticed(tmp_path):
    folder = embeddings_folder(tmp_path / "set", VECTORS)
    part = next(folder.glob("*.parquet"))
    pq.write_table(pq.read_table(part)[:5], part)
    with pytest.raises(UserError, match="added or removed"):
        open_embeddings(folder)


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 4)])
def test_parquet_from_other_tools(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("arcray.retrieval.vectors.BLOCK_VALUES", 8)
    table = pa.table({"id": range(10), "embedding": pa.array((VECTORS * 7).tolist(), kind), "label": [3] * 10})
    pq.write_table(table[:7], tmp_path / "a.parquet", row_group_size=3)
    pq.write_table(table[7:], tmp_path / "b.parquet")
    found = open_embeddings(tmp_path)
    assert (found.count, found.dim, found.ids[9].as_py(), found.labels[0].as_py()) == (10, 4, "9", "3")
    for start in range(10):
        np.testing.assert_allclose(found.read(start, start + 4), unit(VECTORS)[start : start + 4], atol=1e-6)
    assert open_embeddings(tmp_path / "b.parquet").count == 3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ["a", "a"], "embedding": [[1.0], [2.0]]}, "repeats the id 'a'"),
        ({"id": ["a", None], "embedding": [[1.0], [2.0]]}, "row 2 has no id"),
        ({"id": [1.0, 2.0], "embedding": [[1.0], [2.0]]}, "floating-point"),
        ({"id": ["a", "b"], "embedding": [[1.0], [0.0]]}, "'b' is zero"),
        ({"id": ["a", "b"], "embedding": [[1.0], [float("nan")]]}, "'b' is zero or holds NaN"),
        ({"id": ["a", "b"], "embedding": [[1.0], [None]]}, "'b' is zero or holds NaN"),
        ({"id": ["a", "b"], "embedding": [[1.0], [1.0, 2.0]]}, "'b' is missing or does not have 1"),
        ({"id": ["a", "b"], "embedding": [None, [1.0]]}, "'a' is empty"),
        ({"id": ["a"], "embedding": ["[1, 2]"]}, "list of floats"),
        ({"id": ["a"], "vector": [[1.0]]}, "needs the columns"),
    ],
)
def test_bad_parquet_is_named(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "set.parquet")
    with pytest.raises(UserError, match=message):
        open_embeddings(tmp_path / "set.parquet")


def test_equal_ids_alone_do_not_make_the_same_set(tmp_path):
    one, other = (embeddings_folder(tmp_path / name, VECTORS, ids=IDS) for name in ("one", "other"))
    (tmp_path / "link").symlink_to(one)
    first, linked, second = open_together([one, tmp_path / "link", other])
    assert first is linked
    assert first is not second


def test_a_rerun_embeds_only_the_images_whose_read_error_has_passed(place, tmp_path_factory):
    photos = tmp_path_factory.mktemp("photos")
    images = pa.table({"id": IDS, "path": [str(photos / name) for name in IDS]})
    reasons = {1: "input/output error", 2: "missing", 4: "truncated", 7: "missing", 9: "permission denied"}

    def attempt(*batches):
        with EmbeddingsWriter(place, images, model="model", inputs="inputs", dim=4) as running:
            pending = running.pending.tolist()
            for rows in batches:
                running.add(np.array(rows), VECTORS[rows], [reasons.get(row) for row in rows])
                running._flush()
            return pending, running.finish()

    attempt(list(range(9)), [9])
    for row in (1, 4, 7, 9):
        (photos / IDS[row]).write_bytes(b"back")
        del reasons[row]
    pending, done = attempt([1], [7, 9])
    kept = [0, 1, 3, 5, 6, 7, 8, 9]
    assert (pending, done.ids.to_pylist()) == ([1, 7, 9], [IDS[row] for row in kept])
    assert done.skipped.to_pydict() == {"id": ["photo2", "photo4"], "reason": ["missing", "truncated"]}
    assert len((place / "_skipped.csv").read_text().splitlines()) == 3
    np.testing.assert_allclose(done.read(), unit(VECTORS[kept]), atol=1e-6)
    assert attempt()[0] == []


def test_only_a_damaged_or_foreign_part_is_redone(place):
    for name, model in (("ours", "model"), ("theirs", "other")):
        with writer(place / name, model) as first:
            for rows in ([0, 1], [2, 3], [4, 5, 6, 7, 8, 9]):
                add(first, rows)
                first._flush()
    one, two, _ = sorted((place / "ours").glob("part-*"))
    one.write_bytes(one.read_bytes()[:100])
    two.write_bytes((place / "theirs" / two.name).read_bytes())
    with writer(place / "ours") as second:
        assert second.pending.tolist() == [0, 1, 2, 3]
        add(second, [0, 1, 2, 3])
        two.write_bytes((place / "theirs" / two.name).read_bytes())
        assert second.finish().ids.to_pylist() == IDS[:4] + IDS[5:]


def test_a_mistaken_command_does_not_stop_the_job_in_a_bucket(bucket):
    with writer(bucket / "set") as running:
        add(running, list(range(5)))
        running._flush()
        with pytest.MonkeyPatch.context() as another_process:
            another_process.delitem(remote.held, bucket / "set")
            with pytest.raises(UserError, match="another model"), writer(bucket / "set", "other"):
                pass
        add(running, list(range(5, 10)))
        assert running.finish().count == 9
