"""Stored indexes: building, changing and searching them."""

import json
import os
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import ray
from typer.testing import CliRunner

import arcray
from arcray.cli import app
from arcray.core.errors import UserError
from arcray.core.storage import list_files
from arcray.retrieval.embeddings import open_embeddings
from arcray.retrieval.engine import load_faiss
from arcray.retrieval.hosted import HostedShards, open_approximate
from arcray.retrieval.ivf import IvfIndex
from arcray.retrieval.ranking import merge_slices
from arcray.retrieval.shard import Shard
from tests.retrieval.cases import best, catalogue, embeddings_folder, results_of, unit

RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(100, 30))


def clustered(count):
    return (CENTRES[RNG.integers(100, size=count)] + 0.6 * RNG.normal(size=(count, 30))).astype(np.float32)


VECTORS, QUERIES = clustered(12_000), clustered(200)


def stored(folder, rows, vectors=VECTORS, **columns):
    return catalogue(folder, vectors[rows], {"id": [str(row) for row in rows], **columns})


def found_rows(path):
    return np.array([[int(name) for name, _ in pairs] for pairs in results_of(path).values()])


def recall(found, rows):
    truth = np.asarray(rows)[best(unit(QUERIES) @ unit(VECTORS[rows]).T, found.shape[1])]
    return np.mean([np.isin(wanted, got).mean() for wanted, got in zip(truth, found, strict=True)])


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.delitem(os.environ, "RAY_ADDRESS", raising=False)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    embeddings_folder(folder / "q", QUERIES)
    built = arcray.index(stored(folder / "g", range(12_000)), out=folder / "index", recall=0.9, k=20)
    assert built.method == "ivf-pq"
    return folder


def test_an_exact_index_gives_what_its_embeddings_give(sets, place, without_ray, monkeypatch):
    monkeypatch.setattr("arcray.retrieval.index_writer._SEGMENT_BYTES", 2**19)
    built = arcray.index(sets / "g", out=place / "index", memory=0.0005)
    assert (built.method, built.recall, built.count, built.segments) == ("exact", 1, 12_000, 3)
    plain = arcray.search(sets / "q", sets / "g", out=place / "plain.parquet", k=5)
    indexed = arcray.search(sets / "q", built.path, out=place / "indexed.parquet", k=5, shards=2)
    assert results_of(indexed.path) == results_of(plain.path)


def test_the_reported_recall_holds_for_new_queries(sets, tmp_path, without_ray):
    done = arcray.search(sets / "q", sets / "index", out=tmp_path / "r.parquet", k=20)
    reported, rows = arcray.index_info(sets / "index").recall, found_rows(done.path)
    assert 0.9 <= reported < 1
    assert recall(rows, range(12_000)) == pytest.approx(reported, abs=0.03)
    scores = [[score for _, score in pairs] for pairs in results_of(done.path).values()]
    np.testing.assert_allclose(scores, np.take_along_axis(unit(QUERIES) @ unit(VECTORS).T, rows, 1), atol=1e-6)
    hits = arcray.open_gallery(sets / "index").search(QUERIES, 20)
    assert [[hit.row for hit in each] for each in hits] == rows.tolist()


def test_actors_share_an_approximate_index(sets, tmp_path, cluster):
    done = arcray.search(sets / "q", sets / "index", out=tmp_path / "r.parquet", k=20, workers=2)
    assert done.shards == 2
    assert recall(found_rows(done.path), range(12_000)) >= 0.88


def test_too_few_rows_in_the_nearest_lists_are_made_up(sets):
    index = IvfIndex(open_embeddings(sets / "index").vectors, 100, 1100)
    for k, shortlist in [(300, 400), (999, 999), (5000, 10)]:
        found = index.search_with(unit(QUERIES[:3]).astype(np.float32), k, 1, shortlist)
        assert all(len(set(rows) & set(range(100, 1100))) == min(k, 1000) for rows in found.rows)
        assert np.isfinite(found.scores).all()


def test_the_budget_and_the_data_choose_the_method(sets, tmp_path, capsys):
    finest = arcray.index_info(sets / "index").memory
    coarser = arcray.index(sets / "g", out=tmp_path / "a", recall=0.8, k=5, memory=finest * 0.9, queries=sets / "q")
    assert (coarser.method, coarser.memory <= finest * 0.9, coarser.recall >= 0.8) == ("ivf-pq", True, True)
    assert arcray.index(coarser.path, out=coarser.path, recall=0.8, memory=finest / 10).method == "exact"
    assert "smallest codes need" in capsys.readouterr().err
    noise = stored(tmp_path / "noise", range(10_000), RNG.normal(size=(10_000, 30)).astype(np.float32))
    assert arcray.index(noise, out=tmp_path / "b", recall=0.999).method == "exact"
    assert not list((tmp_path / "b").glob("*.codes"))


def test_an_approximate_index_grows_and_shrinks(sets, place, tmp_path, without_ray):
    index = arcray.index(stored(tmp_path / "first", range(10_000)), out=place / "index", recall=0.9, k=20).path
    before = list_files(index)
    assert arcray.index_add(index, sets / "g").added == 2000
    assert arcray.index_remove(index, [str(row) for row in range(0, 12_000, 20)]).recall >= 0.9
    assert all(list_files(index)[name] == stat for name, stat in before.items() if name.startswith("segment"))
    rows = found_rows(arcray.search(sets / "q", index, out=place / "r.parquet", k=20).path)
    assert (rows % 20).all()
    assert recall(rows, [row for row in range(12_000) if row % 20]) >= 0.88


def test_any_series_of_changes_keeps_the_rows_in_few_segments(tmp_path):
    rng, held = np.random.default_rng(1), dict.fromkeys(range(40))
    index = arcray.index(stored(tmp_path / "first", list(held)), out=tmp_path / "index").path
    for turn in range(24):
        if turn % 3 == 2:
            gone = rng.choice(list(held), 9, replace=False)
            arcray.index_remove(index, [str(row) for row in gone])
            held = {row: shop for row, shop in held.items() if row not in gone}
        else:
            rows = rng.choice(200, 5, replace=False).tolist()
            arcray.index_add(index, stored(tmp_path / str(turn), rows, shop=[str(turn)] * 5), replace=True)
            held = {row: shop for row, shop in held.items() if row not in rows} | dict.fromkeys(rows, str(turn))
        opened = open_embeddings(index)
        assert (opened.ids.to_pylist(), opened.column("shop").to_pylist()) == ([*map(str, held)], [*held.values()])
        np.testing.assert_allclose(opened.read(1, -1), unit(VECTORS[list(held)[1:-1]]), atol=1e-6)
        assert len(opened.vectors.segments) <= 4
    assert len(list(index.glob("*.f32"))) <= 8


def test_a_change_that_fails_leaves_the_index_as_it_was(tmp_path, place, monkeypatch):
    index = arcray.index(stored(tmp_path / "first", range(10)), out=place / "index").path
    reader, newer = open_embeddings(index), stored(tmp_path / "newer", range(5, 20))
    with monkeypatch.context() as patch:
        patch.setattr("arcray.retrieval.index_writer.write_record", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            arcray.index_add(index, newer, sync=True)
    assert open_embeddings(index).ids == reader.ids
    done = arcray.index_add(index, newer, sync=True)
    assert (done.added, done.replaced, done.removed, done.count) == (10, 0, 5, 15)
    assert open_embeddings(index).same_set(open_embeddings(newer))
    np.testing.assert_allclose(reader.read(), unit(VECTORS[:10]), atol=1e-6)
    needed = reader.vectors.names() | open_embeddings(index).vectors.names()
    assert {name for name in list_files(index) if name[0] not in "._"} == needed


def test_sync_brings_the_models_new_choice_of_reranking(tmp_path):
    index = arcray.index(embeddings_folder(tmp_path / "e", QUERIES), out=tmp_path / "index").path
    record = tmp_path / "e" / "_meta.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"rerank": "qe:k=3"}))
    arcray.index_add(index, tmp_path / "e", sync=True)
    assert open_embeddings(index).meta.rerank == "qe:k=3"


def test_mistakes_are_refused_and_change_nothing(tmp_path):
    first = stored(tmp_path / "first", range(10))
    index = arcray.index(first, out=tmp_path / "index").path
    clashing, other = stored(tmp_path / "clash", range(10), -VECTORS), stored(tmp_path / "other", range(20, 30))
    record = (index / "_index.json").read_bytes()
    for message, call in {
        "add --replace": lambda: arcray.index_add(index, clashing),
        "holds vectors which": lambda: arcray.index(clashing, out=index),
        "shares no id": lambda: arcray.index_add(index, other, sync=True),
        "different models": lambda: arcray.index_add(index, embeddings_folder(tmp_path / "m", QUERIES, model="new")),
        "has 30 values": lambda: arcray.index_add(index, embeddings_folder(tmp_path / "w", QUERIES[:, :8])),
        "does not hold '77'": lambda: arcray.index_remove(index, ["1", "77"]),
        "every image": lambda: arcray.index_remove(index, [str(row) for row in range(10)]),
        "Say which": lambda: arcray.index_remove(index),
        "is not an index": lambda: arcray.index_add(first, other),
        "own folder": lambda: arcray.index(first, out=first / "index"),
        "holds other files": lambda: arcray.index(first, out=other),
        "--recall is 95": lambda: arcray.index(first, out=index, recall=95),
        "auto, ivf-pq or hnsw": lambda: arcray.index(first, out=index, recall=0.9, method="lsh"),
        "needs a --recall": lambda: arcray.index(first, out=index, method="hnsw"),
    }.items():
        with pytest.raises(UserError, match=message):
            call()
    assert (index / "_index.json").read_bytes() == record
    next(index.glob("*.f32")).write_bytes(b"cut")
    with pytest.raises(UserError, match="wrong size"):
        open_embeddings(index)


def test_the_commands(tmp_path, without_ray):
    def run(*words):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    index, out = tmp_path / "index", tmp_path / "twins.parquet"
    twins = np.concatenate([VECTORS[:6], VECTORS[:1] + 0.001])
    assert "Exact" in run("index", stored(tmp_path / "a", range(6), shop=list("nnnsss")), "--out", index)
    assert "Added 1," in run("index", "add", index, stored(tmp_path / "b", [6], twins))
    (tmp_path / "gone.csv").write_text("ID\n1\n")
    assert "Removed 2." in run("index", "remove", index, "2", "--ids", tmp_path / "gone.csv")
    assert "3 of 5 queries have no match" in run("search", index, index, "--out", out, "--min-score", "0.99")
    assert {query: pairs[0][0] for query, pairs in results_of(out).items()} == {"0": "6", "6": "0"}
    assert "Removed 3." in run("index", "remove", index, "--where", "shop=s")
    assert json.loads(run("index", "info", index, "--json"))["count"] == 2


def test_graphs_grow_shrink_and_are_shared_out(sets, place, tmp_path, without_ray):
    first = stored(tmp_path / "first", range(10_000))
    built = arcray.index(first, out=place / "index", recall=0.95, k=20, method="hnsw")
    assert (built.method, built.recall >= 0.95) == ("hnsw", True)
    before = list_files(built.path)
    arcray.index_add(built.path, sets / "g")
    changed = arcray.index_remove(built.path, [str(row) for row in range(0, 12_000, 7)])
    assert (changed.method, changed.segments, changed.recall >= 0.95) == ("hnsw", 2, True)
    assert all(list_files(built.path)[name] == stat for name, stat in before.items() if name.startswith("segment"))
    done = arcray.search(sets / "q", built.path, out=place / "r.parquet", k=20)
    rows = found_rows(done.path)
    assert (rows % 7).all()
    assert recall(rows, [row for row in range(12_000) if row % 7]) >= 0.93
    scores = [[score for _, score in pairs] for pairs in results_of(done.path).values()]
    np.testing.assert_allclose(scores, np.take_along_axis(unit(QUERIES) @ unit(VECTORS).T, rows, 1), atol=1e-6)

    opened, queries, parts = open_embeddings(built.path), unit(QUERIES).astype(np.float32), []
    for worker in range(3):
        shards = HostedShards(3, only=range(worker, worker + 1))
        shards.each(Shard.load, opened.vectors)
        parts += shards.each(Shard.search, queries, 20)
    assert sum(part.rows.size > 0 for part in parts) == 2
    assert (np.array(opened.ids.to_pylist(), int)[merge_slices(parts, 20).rows] == rows).mean() > 0.99
    nearly_all = open_approximate(opened.vectors, 0, opened.count).search_with(queries[:2], opened.count - 1, 1, 1)
    assert all(len(set(each)) == opened.count - 1 for each in nearly_all.rows)
    assert np.isfinite(nearly_all.scores).all()


def test_graphs_are_chosen_where_codes_are_too_rough_and_memory_allows(tmp_path, monkeypatch):
    monkeypatch.setattr("arcray.retrieval.index_tuning._GROUPS", (16,))
    rng = np.random.default_rng(2)
    vectors = (rng.normal(size=(10_000, 12)) @ rng.normal(size=(12, 32))).astype(np.float32)
    gallery = stored(tmp_path / "g", range(10_000), vectors)
    roomy = arcray.index(gallery, out=tmp_path / "a", recall=0.97, k=5)
    assert (roomy.method, roomy.recall >= 0.97) == ("hnsw", True)
    assert not [*roomy.path.glob("*.codes"), *roomy.path.glob("quantiser-*")]
    assert arcray.index(gallery, out=tmp_path / "b", recall=0.97, k=5, memory=roomy.memory * 0.9).method != "hnsw"


@pytest.fixture
def gpu_searches(monkeypatch):
    """Stands in for faiss-gpu, with its limits and its -1 ids. It lists the k of each search."""
    faiss, asked = load_faiss(), []

    class OnGpu:
        def __init__(self, resources, index, config):
            assert config.interleavedLayout or index.pq.nbits == 8
            self.index, self.d = faiss.clone_index(index), index.d

        def search(self, queries, k):
            assert max(k, self.nprobe) <= 2048
            asked.append(k)
            return self.index.search(queries, k, params=faiss.SearchParametersIVF(nprobe=self.nprobe))

    stand_ins = {"GpuIndexIVFPQ": OnGpu, "GpuIndexIVFPQConfig": SimpleNamespace, "StandardGpuResources": object}
    for name, value in {**stand_ins, "get_num_gpus": lambda: 1}.items():
        monkeypatch.setattr(faiss, name, value, raising=False)
    return asked


def test_a_gpu_keeps_its_limit_and_padding_to_itself(sets, gpu_searches):
    vectors, queries = open_embeddings(sets / "index").vectors, unit(QUERIES).astype(np.float32)
    index = open_approximate(vectors, 0, vectors.count, gpu=True)
    assert recall(index.search(queries, 20).rows, range(12_000)) >= 0.87
    for k, on_gpu in [(2048, True), (2049, False)]:
        gpu_searches.clear()
        found = index.search_with(queries[:3], k, 1, k)  # one list holds far fewer
        assert bool(gpu_searches) == on_gpu
        assert all(len(set(rows) & set(range(12_000))) == k for rows in found.rows)
        np.testing.assert_allclose(
            found.scores, np.einsum("qd,qkd->qk", queries[:3], unit(VECTORS)[found.rows]), 0, 1e-6
        )


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_search_takes_the_gpu_that_faiss_can_use(sets, tmp_path, gpu_searches, without_ray, monkeypatch, device):
    monkeypatch.setattr("arcray.ray_jobs.search.is_small", lambda *_: False)
    monkeypatch.setattr("arcray.ray_jobs.cluster.local_gpus", lambda: 1)
    monkeypatch.setattr("arcray.retrieval.shard._has_tensor_cores", lambda: False)
    done = arcray.search(sets / "q", sets / "index", out=tmp_path / "r.parquet", k=20, device=device)
    assert bool(gpu_searches) == (device == "auto")
    assert recall(found_rows(done.path), range(12_000)) >= 0.87


def test_codes_that_a_gpu_refuses_stay_on_the_cpus(sets, gpu_searches, monkeypatch, capsys):
    monkeypatch.setattr(load_faiss(), "GpuIndexIVFPQ", Mock(side_effect=RuntimeError("out of memory")))
    index = open_approximate(open_embeddings(sets / "index").vectors, 0, 12_000, gpu=True)
    assert "out of memory" in capsys.readouterr().err
    assert recall(index.search(unit(QUERIES).astype(np.float32), 20).rows, range(12_000)) >= 0.87
