"""Reports as a browser shows them."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import arcray
from arcray.core.sheets import write_skipped
from arcray.core.storage import read_record, write_record
from arcray.retrieval.groups import Groups
from arcray.retrieval.truth import Truth, truth_by_label
from arcray.web.report import MAX_SKIPPED
from tests.browser import PHONE, chromium, overflows, page  # noqa: F401
from tests.web.runs import BAD, FINAL, GALLERY, HTML, PERFECT, PHOTO, QUERIES, images, log_steps, run, search

CHAIN = "diffuse:<b>k=5</b>,alpha=4,anchor=0.1+labels:at=0.612,width=0.05,bonus=0,penalty=0.2+keep:k=2+match:above=0.5"


@pytest.fixture
def show(page):  # noqa: F811
    def opened(*folders, **options):
        page.goto(arcray.report(folders, **options).path.as_uri())
        return page

    return opened


def rows(tab, table):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()).filter(Boolean))"
    return tab.locator(f"{table} tbody tr").evaluate_all(script)


def marks(tab, part="#worst"):
    return [strip.locator(".tile b").all_text_contents() for strip in tab.locator(f"{part} .strip").all()]


def test_a_report_shows_the_whole_run_and_keeps_labels_as_text(show, tmp_path):
    log_steps(tmp_path, range(1, 21))
    tab = show(run(tmp_path, search(tmp_path, untrained=BAD, before_rerank=PERFECT), CHAIN))
    assert [row[:3] for row in rows(tab, "#scores")] == [
        ["Untrained", "0.000", "0.000"],
        ["Trained", "1.000", "1.000"],
        ["Re-ranked", "0.521", "0.250"],
    ]
    assert tab.locator("#scores p.name b").text_content() == CHAIN
    assert tab.locator("#scores .lead b").all_text_contents() == ["+1.000", "\N{MINUS SIGN}0.479"]
    assert rows(tab, "#classes") == [
        ["apple", "0.250", "0.000", "0.000", "2"],
        ["corn", "0.583", "0.000", "0.000", "1"],
        [HTML, "1.000", "0.000", "1.000", "1"],
    ]
    confusions = [" ".join(text.split()) for text in tab.locator(".confusion p").all_text_contents()]
    assert confusions == [f"apple taken for {HTML}", "2 of 2 queries", "corn taken for apple", "1 of 1 query"]
    assert marks(tab) == [["Query", "✕ 1", "✕ 2", "✕ 3", "✕ 4", "✓ >4"], ["Query", "✕ 1", "✓ 2", "✕ 3", "✓ 4"]]
    assert tab.locator("#training .chart polyline").count() == 5
    assert rows(tab, "#training") == [["one", "32", "2", "20", "10", "0.1", "1.250", "0.500", "50", "25.0%", "4.0 s"]]
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 100) && !document.scripts.length")
    assert "default-src 'none'" in tab.locator("meta[http-equiv]").get_attribute("content")

    tab.get_by_role("link", name="Recipe").click()
    tab.get_by_text("Every setting").click()
    assert tab.locator("#recipe pre").is_visible() and tab.evaluate("scrollY") > 0
    assert not overflows(tab)
    tab.set_viewport_size(PHONE)
    assert not overflows(tab)


def test_skipped_files_are_listed_exactly(show, tmp_path):
    names = ["=1+1.jpg", "two  spaces, a comma.jpg", f"{'long/' * 80}é.jpg", HTML]
    answered = {name: listed for name, listed in FINAL.items() if name != "qa2"}
    run(tmp_path, search(tmp_path, unreadable=["qa2"], final=answered))
    write_skipped(tmp_path / "skipped.csv", [(name, "not an image") for name in [*names, "line\nbreak"]])
    tab = show(tmp_path)
    expected = [[name, "training", "not an image"] for name in sorted([*names, r"line\nbreak"])]
    assert rows(tab, "#skipped") == [*expected, ["qa2", "query", "truncated"]]
    assert rows(tab, "#classes")[0] == ["apple", "0.250", "0.000", "2"]  # the unreadable query counts as a miss
    tab.set_viewport_size(PHONE)
    assert not overflows(tab)


def test_photos_and_folders_that_have_gone_leave_the_scores(show, tmp_path):
    photo, folder = shutil.copy(PHOTO, tmp_path / "photo.jpg"), tmp_path / "run"
    run(folder, search(folder, gallery=images(GALLERY, str(photo))))
    photo.unlink()
    tab = show(folder)
    assert "6 of the photos" in tab.locator(".notice").inner_text()
    assert tab.locator("#worst .strip").first.locator(".lost").all_text_contents() == ["b2", "b1", "c1", "c2", "a1"]
    for gone in ("embeddings", "truth.parquet", "results.parquet"):
        (shutil.rmtree if gone == "embeddings" else type(folder).unlink)(folder / gone)
        assert rows(show(folder), "#scores")[0][:2] == ["Trained", "0.521"]


def test_several_sets_each_keep_their_protocol(show, tmp_path):
    root, nameless = tmp_path / "domains", images(dict.fromkeys(GALLERY))

    def graded(*ids):
        return Groups(np.zeros(1, int), pa.array(ids), np.zeros(len(ids), int))

    usage = pa.nulls(1, pa.string())
    oxford = Truth("retrieval", pa.array(["q"]), graded("a1", "a2"), usage, graded("c1"), graded("a2"))
    oxford = replace(oxford, protocol="revisited")
    among_themselves = images({"a1": "apple", "a2": "apple", "c1": "corn"})
    shops = images(QUERIES).append_column("domain", pa.array(["north", "north", HTML, HTML]))
    scores = {
        "oxford": search(root / "oxford", images({"q": None}), nameless, truth=oxford, final={"q": "c1 b1 a1 a2"}),
        "own": search(root / "own", *[among_themselves] * 2, final={"a1": "c1 a2", "a2": "a1 c1", "c1": "a1 a2"}),
        "shop": search(root / "shop", truth=truth_by_label(shops, images(GALLERY))),
        "unknown": search(root / "unknown", truth=False),
    }
    tab = show(run(tmp_path, scores))
    assert tab.locator("#scores h3").all_text_contents() == ["All data sets", "oxford", "own", "shop"]
    table = {row[0]: row[1] for row in rows(tab, "#scores .parts")}
    assert (table["own"], table["Hard"], table["north"], table[HTML]) == ("0.750", "0.250", "0.250", "0.792")
    assert ["Query", "✕ 1", "✓ 2", "✓ 3"] in marks(tab)  # Oxford's junk takes no place
    assert marks(tab, "#unscored")[0] == ["Query", "1", "2", "3", "4"]
    assert ["a1 oxford", "0.417", "0.000", "1"] in rows(tab, "#classes")
    assert not tab.locator(".lost").count()


def test_an_ensemble_that_only_trained_shows_its_members(show, tmp_path):
    log_steps(run(tmp_path / "members/new"), range(1, 4))
    tab = show(run(tmp_path, stages={}, combine="concat", members={"new": {}, "given": {"model": "elsewhere"}}))
    assert tab.locator("#training > h3").all_text_contents() == ["Member new"]
    assert tab.locator(".headlines strong").all_text_contents() == ["0.500", "1.250", "0.6 s"]
    assert not tab.locator("#scores").count()


def test_every_list_at_its_cap_stays_under_ten_megabytes(show, tmp_path):
    noise = tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(2, size=(176, 176, 3), dtype=np.uint8) * 255).save(noise)
    labels, folder = [f"{number}{'&' * 300}" for number in range(1100)], tmp_path / "run"
    queries, gallery = ({f"{kind}{label}": label for label in labels} for kind in "qg")
    final = {name: " ".join(list(gallery)[-9:]) for name in queries}
    run(folder, search(folder, images(queries, str(noise)), images(gallery, str(noise)), final=final, untrained=final))
    write_skipped(folder / "skipped.csv", [(f"{number}{'&' * 90}", "missing") for number in range(3000)])
    tab = show(folder)
    assert 6e6 < (folder / "report.html").stat().st_size < 10e6
    assert tab.locator("#skipped tbody tr").count() == MAX_SKIPPED
    assert "3,000 could not be used. This page lists 2,000" in tab.locator("#skipped .lead").inner_text()
    assert "The next 990, of 1,100 classes" in tab.locator("#classes summary").inner_text()


def test_a_comparison_shows_the_verdicts_and_the_settings_that_differ(show, tmp_path):
    first, second = tmp_path / "a/run", tmp_path / "b/run"
    run(first, search(first, final=BAD))
    run(second, search(second, final=PERFECT), CHAIN, seed=1)
    tab = show(first, second, out=tmp_path / "both.html")
    found = rows(tab, ".differences")[0]
    assert found == ["mAP@100", "b/run", "+1.000", "+1.000 to +1.000", "1.000", "0.000", "4 / 0", "better"]
    assert rows(tab, "#settings") == [["re-ranking used", "none", CHAIN], ["seed", "0", "1"]]
    tab.set_viewport_size(PHONE)
    assert not overflows(tab)


def test_the_headline_keeps_what_training_added_apart_from_reranking(show, tmp_path):
    def steps(folder):
        found = show(folder).locator(".headlines .card").first.locator(".step").all_text_contents()
        return [" ".join(text.split()) for text in found]

    one, root = tmp_path / "one", tmp_path / "two/domains"
    run(one, search(one, final=PERFECT, untrained=BAD, before_rerank=FINAL), CHAIN)
    assert steps(one) == ["+0.521 training, from 0.000", "+0.479 re-ranking, from 0.521"]
    ranked = search(root / "ranked", final=PERFECT, untrained=BAD, before_rerank=FINAL)
    run(root.parent, {"ranked": ranked, "plain": search(root / "plain", untrained=BAD)}, CHAIN)
    assert steps(root.parent) == ["+0.521 training, from 0.000", "+0.240 re-ranking, from 0.521"]


@pytest.mark.parametrize("prefix", ["", "shop/"])
def test_unreadable_photos_are_counted_once_and_said_to_lower_the_scores(show, tmp_path, prefix):
    final = dict.fromkeys(("qa", "qb", "qc"), "a1 b1 c1")
    run(tmp_path, search(tmp_path, unreadable=["a2", "b2", "c2", "qa2"], final=final))
    write_skipped(tmp_path / "skipped.csv", [(prefix + name, "truncated") for name in ("a2", "b2", "c2", "other")])
    tab = show(tmp_path)
    (notice,) = tab.locator(".notice").all_inner_texts()
    assert "lower the scores" in notice and "Queries: 1," in notice and "Gallery photos: 3," in notice
    assert tab.locator("#skipped .lead").inner_text().startswith("5 could not be used.")
    assert [row[1] for row in rows(tab, "#skipped")] == [*["training, gallery"] * 3, "training", "query"]


def test_a_leak_is_stated_in_the_report_and_in_a_comparison(show, tmp_path):
    leak = {"leaked": 1, "without_leaked": {"map@100": 0.361, "recall@1": 0.0, "queries": 3}}
    tab = show(run(tmp_path, search(tmp_path) | leak))
    notice = tab.locator("#leak").inner_text()
    assert "1 of 4 queries" in notice and "Without them, mAP@100 is 0.361" in notice
    assert rows(tab, "#scores .parts") == [["Without the leaked queries", "0.361", "0.000", "3"]]
    assert "leaks: 1 " in show(tmp_path, tmp_path, out=tmp_path / "both.html").locator(".notice").first.inner_text()


def test_the_subtitle_names_the_backbone_and_data_that_were_used(show, tmp_path):
    model = {"backbone": "timm:resnet18", "pretrained": False}
    run(tmp_path, search(tmp_path), description="EfficientNet-B0 on the shipped grocery photos", model=model)
    training = read_record(tmp_path / "training.json", "training")
    write_record(
        tmp_path / "training.json", "training", training | {"data": [{"name": HTML, "photos": 1200, "classes": 3}]}
    )
    assert show(tmp_path).locator("header p.muted").inner_text() == (
        f"timm:resnet18 from random weights, trained on 1,200 photos of 3 classes in {HTML}. "
        "Searched in a gallery of 6 photos."
    )
