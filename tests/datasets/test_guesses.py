"""Tables whose header, boxes or paths could be understood in more than one way."""

import pytest

import arcray.data
from arcray.core.errors import UserError
from arcray.core.tables import TableFile, source_of
from arcray.datasets.references import parse
from arcray.datasets.sources import open_images
from tests.datasets.photos import write_photos
from tests.saved import save_table

NAMES = ["a.jpg", "my photos/b 1.jpg", "c.jpg"]
LABELS = ["mug", "top", "photo"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("guesses")
    write_photos(root, NAMES)
    return root


@pytest.fixture
def table(folder):
    def write(text):
        (folder / "list.txt").write_text(text)
        return str(folder / "list.txt")

    return write


def rows(spec):
    images = open_images(spec)
    return list(zip(images["id"].to_pylist(), images["label"].to_pylist(), strict=True))


def boxes(spec):
    return [parse(path).box for path in open_images(spec)["path"].to_pylist()]


@pytest.mark.parametrize("delimiter", [",", "\t", " ", "   "])
@pytest.mark.parametrize("above", ["", "3\n", "My photos\n\n", "path{}label\n"])
def test_a_list_needs_no_header_and_no_commas(table, delimiter, above):
    lines = [delimiter.join(row) for row in zip(NAMES, LABELS, strict=True)]
    assert rows(table(above.format(delimiter) + "\n".join(lines))) == list(zip(NAMES, LABELS, strict=True))


@pytest.mark.parametrize("above", ["", "Image path\n", "My list of images\n\nfile\n"])
def test_a_plain_list_of_images(table, above):
    assert rows(table(above + "\n".join(NAMES[::-1][:2]))) == [(name, None) for name in NAMES[::-1][:2]]


def test_a_workbook_needs_no_header(folder):
    assert rows(save_table(folder / "t.xlsx", {"a.jpg": ["c.jpg"], "mug": [7]})) == [("a.jpg", "mug"), ("c.jpg", "7")]


def test_other_columns_without_a_header_are_named_by_place(table):
    assert rows(table("label path\n7 a.jpg\n")) == [("a.jpg", "7")]
    with pytest.raises(UserError, match="#path=column_2,label=column_1"):
        rows(table("7 a.jpg\n8 c.jpg\n"))
    assert rows(table("7 a.jpg\n") + "#path=column_2") == [("a.jpg", None)]
    path = table("7,a.jpg\n8,c.jpg\n")
    with pytest.raises(UserError, match=r"column_2 \('a.jpg'\), with no header.*#path=column_1"):
        rows(path)
    assert rows(f"{path}#path=column_2,label=column_1") == [("a.jpg", "7"), ("c.jpg", "8")]
    assert rows(table("a,x\nc,y\n") + "#path=column_1,suffix=.jpg") == [("a", None), ("c", None)]


def test_a_list_of_ids_needs_no_header(table):
    for text in ("red mug\n007\n", "ID\nred mug\n007\n"):
        assert TableFile(source_of(table(text)), {"id": ["id"]}).read()["id"].to_pylist() == ["red mug", "007"]


@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_cells_that_are_names_of_headers_stay_cells(table, suffix):
    path = table(f"path,view,garment\na{suffix},front,hat\nc{suffix},left,top\n")
    assert rows(f"{path}#suffix={'' if suffix else '.jpg'}") == [(f"a{suffix}", None), (f"c{suffix}", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,x\npath,label\nc.jpg,y\n", "header in row 2, below a row of data"),
        ("a.jpg 1\nc.jpg red mug\n", "'c.jpg red mug' does not have 2 cells"),
        ("path\nb 1.jpg\n", "#root=my photos'"),
        ("path\nb 1\n", r"#root=my photos,suffix=\.jpg'"),
        ("path,left,top,width,height\na.jpg,1,1,9,9\n", "#x=left,y=top'"),
        ("path,x0,y0,x1,y1\na.jpg,1,1,9,9\n", "#left=x0,top=y0,right=x1,bottom=y1'"),
        ('path,bbox\na.jpg,"[[1, 1, 9, 9], [2, 2, 5, 5]]"\n', "not one list of four numbers"),
    ],
)
def test_the_cause_and_the_option_are_named(table, text, message):
    with pytest.raises(UserError, match=message):
        rows(table(text))


@pytest.mark.parametrize("place", ["13.4,22.5", "-58.4,-34.6"])
def test_a_place_and_a_size_are_no_box(table, place):
    path = table(f"path,x,y,width,height\na.jpg,{place},48,36\nc.jpg,{place},48,36\n")
    with pytest.raises(UserError, match="are the columns x, y, width, height a crop box"):
        boxes(path)
    assert boxes(f"{path}#box=") == [None, None] and all(boxes(f"{path}#box=xywh"))


def test_guesses_are_printed_for_embedding_too(table, capsys):
    assert boxes(table("file,sku,x,y,w,h,note\na.jpg,7,1,2,10,20,n\n")) == [(1, 2, 11, 22)]
    said = capsys.readouterr().err
    assert "file as the path, sku as the label, and not note. Each photo is cropped to its x, y, w, h." in said


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_box_in_one_cell_needs_its_form(folder, suffix):
    path = save_table(folder / f"t{suffix}", {"path": ["a.jpg", "c.jpg"], "bbox": [[4.0, 2.0, 20.5, 30.0], None]})
    with pytest.raises(UserError, match="which form of box is in the column bbox"):
        boxes(path)
    assert boxes(f"{path}#box=xywh") == [(4, 2, 24.5, 32), None]
    assert boxes(f"{path}#box=xyxy") == [(4, 2, 20.5, 30), None]
    assert boxes(f"{path}#box=") == [None, None]


def test_a_carton_is_no_crop_box(table):
    assert boxes(table("path,box\na.jpg,B-12\n")) == [None]


def test_check_lists_every_empty_box(table):
    path = table("path,label,x1,y1,x2,y2\na.jpg,m,9,0,9,9\nc.jpg,m,0,0,0,0\nmy photos/b 1.jpg,m,0,0,9,9\n")
    found = arcray.data.check(path).of("unreadable")
    assert {each.id: each.detail for each in found} == dict.fromkeys(NAMES[::2], "the box holds no pixel of the image")
