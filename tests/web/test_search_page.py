import pytest
from playwright.sync_api import expect

from tests.browser import PHONE, chromium, overflows, page  # noqa: F401
from tests.web.served import CLASSES, MARKUP, PHOTOS, QUERIES, TOKEN, serving, shop_gallery, shop_model, side_by_side

# ruff: noqa: F811
HAND_OVER = """([type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "given.jpg"));
    const Kind = type === "paste" ? ClipboardEvent : DragEvent;
    document.body.dispatchEvent(new Kind(type, {clipboardData: data, dataTransfer: data, bubbles: true}));
}"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    model = shop_model(tmp_path_factory.mktemp("shop") / "model")
    return model, shop_gallery(model, model.parent / "gallery")


@pytest.fixture(scope="module")
def url(shop):
    with serving(*shop, columns=["shelf"], upload_mb=0.5, no_match_below=0.999) as address:
        yield address


@pytest.fixture
def opened(page, url):
    page.goto(url)
    expect(page.locator("#matches li")).to_have_count(len(PHOTOS))
    return page


def pick(page, content, name="photo.png"):
    with page.expect_file_chooser() as chooser:
        page.locator("#drop:visible, #another:visible").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def best(page):
    return page.locator("#matches li:has(.rank:visible) .id").first


def test_upload_crop_and_click_through(opened):
    pick(opened, side_by_side(PHOTOS[5], PHOTOS[9]))
    expect(opened.locator("#title")).to_have_text(f"{len(PHOTOS)} matches")
    frame = opened.locator("#photo").bounding_box()
    opened.mouse.move(frame["x"] + frame["width"] / 2, frame["y"] + 0.5)
    opened.mouse.down()
    opened.mouse.move(frame["x"] + frame["width"] + 20, frame["y"] + frame["height"] + 20)
    with opened.expect_response("**/search") as answer:
        opened.mouse.up()
    assert answer.value.json()["matches"][0]["score"] > 0.99
    expect(best(opened)).to_have_text(PHOTOS[9].name)
    expect(opened.locator("#matches img").first).not_to_have_js_property("naturalWidth", 0)

    third = opened.locator("#matches .id").nth(2).text_content()
    opened.locator("#matches button").nth(2).click()
    expect(best(opened)).to_have_text(third)
    opened.get_by_role("button", name="Back").click()
    expect(best(opened)).to_have_text(PHOTOS[9].name)
    expect(opened.locator("#box")).to_be_visible()


def test_drop_and_paste(opened):
    for type, photo in (("drop", PHOTOS[6]), ("paste", PHOTOS[13])):
        opened.evaluate(HAND_OVER, [type, list(photo.read_bytes())])
        expect(best(opened)).to_have_text(photo.name)


def test_a_bad_file_is_named_and_the_page_goes_on(opened):
    pick(opened, b"text", "<b>notes.png")
    expect(opened.locator("#error")).to_have_text("Cannot use <b>notes.png: not an image.")
    pick(opened, bytes(600_000))
    expect(opened.locator("#error")).to_contain_text("over the limit of 0.5 MB")
    pick(opened, PHOTOS[4].read_bytes())
    expect(best(opened)).to_have_text(PHOTOS[4].name)
    expect(opened.locator("#error")).to_be_hidden()


def test_markup_stays_text_and_fits_a_phone(opened):
    opened.set_viewport_size(PHONE)
    pick(opened, PHOTOS[0].read_bytes(), f"{MARKUP.replace('/', '')}{'long' * 40}.jpg")
    expect(best(opened)).to_have_text(PHOTOS[0].name)
    expect(opened.locator("#matches .label").first).to_have_text(MARKUP)
    assert not overflows(opened)
    opened.locator("#matches button").first.click()
    expect(opened.locator("#query-name")).to_have_text(MARKUP)
    assert opened.locator("b, img[src=x]").count() == 0


def test_a_chain_is_named_by_its_steps(page, shop):
    with serving(*shop, rerank="diffuse+keep") as address:
        page.goto(address)
        page.locator("#matches button").first.click()
        expect(page.locator("#status")).to_contain_text("re-ranked: diffuse, keep")


def test_options_narrow_the_matches(opened):
    pick(opened, QUERIES[0].read_bytes())
    expect(best(opened)).to_be_visible()
    opened.get_by_label("shelf").fill("low")
    opened.keyboard.press("Tab")
    expect(opened.locator("#matches li")).to_have_count(len(PHOTOS) // 2)
    opened.get_by_label("One result per label").check()
    expect(opened.locator("#matches li")).to_have_count(len(CLASSES))
    opened.get_by_label("Say when nothing matches").check()
    expect(opened.locator("#title")).to_have_text("No match")


def test_the_page_asks_for_the_token(page, shop):
    with serving(*shop, token=TOKEN) as url:
        page.goto(url)
        for token, shown in (("wrong", "#wrong-token"), (TOKEN, "#matches img[src]")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator(shown).first).to_be_visible()


def test_the_api_page_works_offline(page, url):
    page.set_viewport_size(PHONE)
    page.goto(f"{url}/docs")
    expect(page.locator("section", has_text="/api/search")).to_contain_text("Give only the best match of each label.")
    assert not overflows(page)
