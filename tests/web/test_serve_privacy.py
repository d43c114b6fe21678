"""What a server keeps from its callers, and how much memory they can make it keep."""

import io
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests
from PIL import Image

import arcray
from arcray.web import serve_photos
from tests.web.served import PHOTOS, embedded, serving, shop_model

COSTS = ["secret-1.10", "secret-2.20", "secret-3.30"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shop_model(tmp_path_factory.mktemp("shop") / "model")


@pytest.fixture(scope="module")
def catalogue(model):
    columns = {"label": ["milk", "milk", "pear"], "supplier_cost": COSTS, "brand_name": ["Acme", "Bolt", "Bolt"]}
    return embedded(model, model.parent / "catalogue", PHOTOS[:3], **columns)


def search(url, **fields):
    return requests.post(f"{url}/api/search", fields, files={"file": PHOTOS[0].read_bytes()})


@pytest.mark.parametrize(("named", "served"), [([], {}), (["Brand Name"], {"brand_name": "Acme"})])
@pytest.mark.parametrize("indexed", [False, True])
def test_only_the_named_columns_are_served(model, catalogue, tmp_path, named, served, indexed):
    gallery = arcray.index(catalogue, out=tmp_path / "index").path if indexed else catalogue
    with serving(model, gallery, columns=named) as url:
        best = search(url).json()["matches"][0]
        assert (best["id"], best["label"], best["columns"]) == ("0", "milk", served)
        assert list(requests.get(f"{url}/api/info").json()["columns"]) == ["label", *served]
        assert len(search(url, where="label=milk").json()["matches"]) == 2
        assert search(url, where="brand_name=Bolt").ok == bool(named)
        answers = [requests.get(url + page) for page in ("/", "/docs", "/openapi.json", "/api/info")]
        answers += [search(url), search(url, where="supplier_cots=1"), search(url, where="zzz=1")]
        assert not any(word in answer.text for answer in answers for word in ("secret", "supplier_cost"))


def test_a_filter_cannot_tell_a_hidden_column_from_an_absent_one(model, catalogue):
    bare = embedded(model, model.parent / "bare", PHOTOS[:3], label=["milk", "milk", "pear"])
    filters = [f"supplier_cost={COSTS[0]}", "supplier_cost=0", f"Supplier-Cost={COSTS[0]}", "supplier_cost="]
    answers = []
    for gallery in (catalogue, bare):
        with serving(model, gallery) as url:
            answers.append([(each.status_code, each.text) for each in (search(url, where=one) for one in filters)])
    assert answers[0] == answers[1] and {status for status, _ in answers[0]} == {400}


@pytest.mark.parametrize(("name", "message"), [("brand", "Did you mean 'brand_name'"), ("Path", "paths to itself")])
def test_a_column_that_cannot_be_served_is_refused_at_the_start(model, catalogue, name, message):
    with pytest.raises(arcray.UserError, match=message):
        arcray.serve(model, catalogue, columns=[name], port=0, background=True)


def test_ids_that_are_absolute_paths_lose_their_folders_and_still_work(model, tmp_path):
    ids = ["/home/private/a/1.jpg", "/home/private/b/1.jpg", "s3://private/1.jpg", r"C:\private\1.jpg", "shelf/1.jpg"]
    with serving(model, embedded(model, tmp_path / "gallery", PHOTOS[:5], id=ids)) as url:
        found, info = search(url), requests.get(f"{url}/api/info")
        served = [each["id"] for each in info.json()["examples"]]
        assert "private" not in found.text + info.text
        assert len(set(served)) == 5 and served[-1] == ids[-1] and all(each.endswith("/1.jpg") for each in served)
        for name in served:
            assert requests.get(f"{url}/api/image", {"id": name}).ok
            assert requests.post(f"{url}/api/search", {"id": name}).json()["matches"][0]["id"] == name
        assert requests.get(f"{url}/api/image", {"id": ids[0]}).status_code == 404
        assert [len(search(url, where=f"id={name}").json()["matches"]) for name in (ids[0], served[0])] == [0, 1]


def test_kept_thumbnails_are_bounded_in_bytes():
    thumbnails, photo = serve_photos.Thumbnails(most_bytes=100_000), str(PHOTOS[0])
    first = thumbnails.get(photo, 1024)
    assert thumbnails.get(photo, 1024) is first
    tracemalloc.start()
    try:
        asked = sum(len(thumbnails.get(photo, side)) for side in range(900, 1000))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert asked > 500_000 and kept < 150_000


def test_a_small_file_of_many_pixels_leaves_no_memory_behind():
    Image.new("1", (8000, 8000)).save(file := io.BytesIO(), "PNG")
    upload, process = serve_photos.Upload("large.png", file.getvalue()), psutil.Process()
    np.empty(31 * 2**20, np.uint8)  # as after any gallery photo: from now on glibc keeps freed blocks up to this size
    before = process.memory_info().rss
    with ThreadPoolExecutor(1) as decoder:
        for _ in range(3):
            decoder.submit(upload.resized, [224]).result()
            assert process.memory_info().rss - before < 100e6
