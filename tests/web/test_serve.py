import io
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow.parquet as pq
import pytest
import requests
from PIL import ExifTags, Image

import arcray
from arcray.datasets.references import in_span, with_box
from arcray.retrieval.embeddings import open_embeddings
from arcray.retrieval.results import read_results
from tests.inference.stored import stored
from tests.web.served import MARKUP, PHOTOS, QUERIES, TOKEN, embedded, serving, shop_gallery, shop_model, side_by_side

HEIC = Path(__file__).parents[1] / "datasets/halves.heic"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shop_model(tmp_path_factory.mktemp("shop") / "model")


@pytest.fixture(scope="module")
def gallery(model):
    return shop_gallery(model, model.parent / "gallery")


@pytest.fixture(scope="module")
def queries(model):
    return embedded(model, model.parent / "queries", QUERIES)


@pytest.fixture(scope="module")
def url(model, gallery):
    with serving(model, gallery, columns=["shelf"], upload_mb=0.5, no_match_below=0.999) as address:
        yield address


def post(url, path, file, headers=None, /, **fields):
    files = {"file": ("photo", file.read_bytes() if isinstance(file, Path) else file)} if file is not None else None
    return requests.post(f"{url}/api/{path}", fields, files=files, headers=headers)


def matches(url, file, **fields):
    return post(url, "search", file, **fields).json()["matches"]


def png(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("started", "asked", "batch"),
    [
        ({}, {}, {}),
        ({"rerank": "soft"}, {}, {"rerank": "soft"}),
        ({}, {"one_per_label": True, "where": "shelf=low"}, {"one_per_label": True, "where": {"shelf": "low"}}),
    ],
)
def test_callers_at_once_get_the_batch_jobs_results(model, gallery, queries, tmp_path, started, asked, batch):
    out = arcray.search(queries, gallery, out=tmp_path / "found.parquet", k=4, train=gallery, **batch).path
    wanted = pq.read_table(out).to_pydict()
    with serving(model, gallery, train=gallery, columns=["shelf"], **started) as url, ThreadPoolExecutor(8) as pool:
        found = [match for each in pool.map(lambda file: matches(url, file, k=4, **asked), QUERIES) for match in each]
    assert [(match["rank"], match["id"]) for match in found] == list(zip(wanted["rank"], wanted["id"], strict=True))
    np.testing.assert_allclose([match["score"] for match in found], wanted["score"], atol=1e-3)


def test_embeds_and_recognises_as_the_batch_jobs_do(url, gallery, queries, tmp_path):
    vectors = [post(url, "embed", file).json()["embedding"] for file in QUERIES]
    np.testing.assert_allclose(vectors, open_embeddings(queries).read(), atol=1e-3)
    wanted = read_results(arcray.recognize(queries, gallery, out=tmp_path / "labels.parquet").path)
    found = [post(url, "recognize", file).json() for file in QUERIES]
    assert [each["label"] for each in found] == wanted.labels.to_pylist()
    np.testing.assert_allclose([each["confidence"] for each in found], wanted.confidence, atol=3e-3)


def test_an_index_is_served_as_its_embeddings_are(url, model, gallery, tmp_path):
    arcray.index(gallery, out=tmp_path / "index")
    with serving(model, tmp_path / "index") as indexed:
        found = matches(indexed, QUERIES[0])
        assert requests.get(f"{indexed}/api/image", {"id": found[0]["id"]}).ok
    assert [match["id"] for match in found] == [match["id"] for match in matches(url, QUERIES[0])]


def test_searches_from_a_box_or_an_id_and_can_find_nothing(url):
    (first,) = matches(url, side_by_side(PHOTOS[9], PHOTOS[0]), box="200,0,400,200", k=1)
    assert first["id"].endswith(PHOTOS[0].name)
    assert (first["label"], first["columns"]) == (MARKUP, {"shelf": "top"})
    assert [each["id"] for each in matches(url, None, id=first["id"])] == [
        each["id"] for each in matches(url, PHOTOS[0])
    ]
    assert matches(url, PHOTOS[0], no_match=True) and not matches(url, QUERIES[0], no_match=True)


def test_gallery_photos_are_encoded_anew_and_reached_by_id_only(model, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    Image.open(PHOTOS[0]).resize((600, 300)).save(turned := tmp_path / "turned.jpg", exif=exif)
    (tmp_path / "shard.tar").write_bytes(b"header" + turned.read_bytes())
    (tmp_path / "secret.jpg").write_text("private")
    member = in_span(str(tmp_path / "shard.tar"), 6, turned.stat().st_size)
    paths = [turned, with_box(member, (0, 0, 80, 40)), HEIC, tmp_path / "secret.jpg"]
    with serving(model, embedded(model, tmp_path / "gallery", paths)) as url:
        ids = ["0", "1", "2", "3", str(turned), "../turned.jpg"]
        answers = [requests.get(f"{url}/api/image", {"id": id, "size": 100}) for id in ids]
        assert post(url, "preview", turned).headers["Photo-Size"] == "300x600"
        assert str(tmp_path) not in post(url, "search", HEIC).text + requests.get(f"{url}/api/info").text
    assert [answer.status_code for answer in answers] == [200, 200, 200, 404, 404, 404]
    assert [Image.open(io.BytesIO(answer.content)).size for answer in answers[:2]] == [(50, 100), (80, 40)]
    assert not any(b"private" in answer.content for answer in answers)


@pytest.mark.parametrize(
    ("file", "fields", "status", "message"),
    [
        (b"text", {}, 400, "not an image"),
        (b"", {}, 400, "empty"),
        (PHOTOS[0].read_bytes()[:2000], {}, 400, "truncated"),
        (bytes(500_001), {}, 413, "0.5 MB"),
        (bytes(600_000), {}, 413, "0.5 MB"),
        (png(Image.new("1", (9000, 8000))), {}, 413, "9000 x 8000 pixels"),
        (png(Image.new("1", (1, 5_000_000))), {}, 400, "pixels a side"),
        (None, {"k": 3}, 400, "either a file"),
        (None, {"id": "absent"}, 404, "no image with the id"),
        (None, {"file": "photo.jpg"}, 400, "file: "),
        (PHOTOS[0], {"url": "photo.jpg"}, 400, "url: Extra"),
        (PHOTOS[0], {"k": 0}, 400, "k: "),
        (PHOTOS[0], {"min_score": "nan"}, 400, "min_score: "),
        (PHOTOS[0], {"box": "0,0,9,nan"}, 400, "four numbers"),
        (PHOTOS[0], {"box": "9,9,0,0"}, 400, "no pixel"),
        (PHOTOS[0], {"where": "shelve=top"}, 400, "The gallery has no column 'shelve'"),
        (PHOTOS[0], {"where": "Path=a"}, 400, "paths to itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained(url, file, fields, status, message):
    answer = post(url, "search", file, **fields)
    assert answer.status_code == status and message in answer.json()["detail"]


def test_an_option_in_the_address_is_not_ignored(url):
    assert "Send k as a field" in post(url, "search?k=3", PHOTOS[0]).json()["detail"]


def test_an_upload_of_unstated_length_is_limited_too(url):
    start = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert requests.post(f"{url}/api/search", iter([start, bytes(600_000)]), headers=headers).status_code == 413


def test_without_a_token_other_sites_are_refused(url):
    def status(headers):
        return post(url, "search", PHOTOS[0], headers).status_code

    assert status({"Origin": url, "Sec-Fetch-Site": "same-origin"}) == status({"Host": "localhost:9000"}) == 200
    for name in ("rebound.invalid", "127.0.0.1.rebound.invalid", "["):
        assert status({"Host": name}) == 403
    for headers in ({"Origin": "http://other.invalid"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert status(headers) == 403


def test_with_a_token_the_whole_api_needs_it(model, gallery, monkeypatch):
    monkeypatch.setenv("ARCRAY_TOKEN", TOKEN)
    with serving(model, gallery) as url:
        routes = requests.get(f"{url}/openapi.json").json()["paths"]
        assert {"/api/search", "/api/embed", "/api/recognize", "/api/image"} <= set(routes)
        for path, (method,) in routes.items():
            for headers in ({}, {"Authorization": "Bearer wrong-é"}):
                assert requests.request(method, url + path, headers=headers).status_code == 401
        assert post(url, "search", PHOTOS[0], {"Authorization": f"Bearer {TOKEN}", "Host": "shop.invalid"}).ok


def test_a_server_that_cannot_work_does_not_start(url, model, gallery, tmp_path, monkeypatch):
    monkeypatch.setenv("ARCRAY_TOKEN", "")
    for options, message in [
        ({"host": "0.0.0.0"}, "needs a token"),
        ({"host": ""}, "needs a token"),
        ({"token": "short"}, "16 or more"),
        ({"port": urlsplit(url).port}, "already in use"),
        ({"port": 70000}, "another --port"),
    ]:
        with pytest.raises(arcray.UserError, match=message):
            arcray.serve(model, gallery, background=True, **options)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for _ in range(2):  # the first leaves the port free
        with pytest.raises(arcray.UserError, match="another model"):
            arcray.serve(stored(tmp_path / "other", dim=7), gallery, port=port, background=True)
