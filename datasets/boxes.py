"""The crop boxes of a table that lists images: which columns hold them, and in which form."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arcray.core.errors import UserError, check_choice
from arcray.core.tables import Source, TableFile
from arcray.datasets.cells import Cells
from arcray.datasets.references import BadImage

BOX_HEADERS = {
    "left": ("left", "x_1", "x_min", "bbox_x1"),
    "top": ("top", "y_1", "y_min", "bbox_y1"),
    "right": ("right", "x_2", "x_max", "bbox_x2"),
    "bottom": ("bottom", "y_2", "y_max", "bbox_y2"),
    "x": ("bbox_x", "x"),
    "y": ("bbox_y", "y"),
    "width": ("bbox_w", "bbox_width", "w", "width"),
    "height": ("bbox_h", "bbox_height", "h", "height"),
    "bbox": ("bbox_xyxy", "bbox_xywh", "bbox", "bounding_box", "box"),
}
_CORNERS: tuple[str, ...] = ("left", "top", "right", "bottom")
_SIZED: tuple[str, ...] = ("x", "y", "width", "height")
_FORMS = {"xyxy": "left, top, right, bottom", "xywh": "left, top, width, height"}
# A comma before three digits could separate thousands.
_PIXELS = r"^-?\d{1,9}(\.\d*|,\d\d?|,\d{4,})?([eE][-+]?\d\d?)?$"
_BLANK = r"(?i)^(nan)?$"
_BLANK_LIST = r"(?i)^(nan|none|null|\[\s*\])?$"
_LIST = r"^[\[(\s]*" + r"[,;\s]+".join(rf"(?P<n{place}>-?\d[\d.eE+-]*)" for place in range(4)) + r"[\])\s]*$"
_PROBES = 16
_IF_NO_BOX = "If these columns are no crop box, add #box= after the file's name"

_keep_empty: ContextVar[bool] = ContextVar("keep_empty_boxes", default=False)


@contextmanager
def keeping_empty_boxes() -> Iterator[None]:
    """Inside, a table with an empty box is not refused. That image turns out to be a bad one when it is read."""
    token = _keep_empty.set(True)
    try:
        yield
    finally:
        _keep_empty.reset(token)


def box_roles(file: TableFile, source: Source) -> tuple[str, ...]:
    """The roles that hold the table's boxes. Headers such as `width` count only in the right company."""
    if source.options.get("box") == "":
        return ()
    roles = _found_roles(file, source)
    if form := source.options.get("box"):
        check_choice("form of box", form, {_CORNERS: ["xyxy"], _SIZED: ["xywh"]}.get(roles, _FORMS))
    return roles


def _found_roles(file: TableFile, source: Source) -> tuple[str, ...]:
    named = {role for role, value in source.options.items() if value}
    for roles in (("bbox",), _CORNERS, _SIZED):
        if named & set(roles):
            file.require(*roles)
            return roles
    for roles in (_CORNERS, _SIZED):
        if file.has(*roles):
            return roles
    if "box" in named:
        file.require("bbox")
    if file.has("bbox"):
        return ("bbox",)
    if sum(map(file.has, _CORNERS)) > 2 and not source.options.keys() & set(_CORNERS):
        file.require(*_CORNERS)
    _refuse_other_forms(file, source)
    return ()


def _refuse_other_forms(file: TableFile, source: Source) -> None:
    if not file.has("left", "top") or source.options.keys() & set(BOX_HEADERS):
        return
    left, top = file.roles["left"][0], file.roles["top"][0]
    if {"x0", "y0"} <= set(file.names):
        options = f"left=x0,top=y0,right={left},bottom={top}"
    elif file.has("width", "height"):
        options = f"x={left},y={top}"
    else:
        return
    raise UserError(f"{file.path} seems to have crop boxes. To use them, give '{file.path}#{options}'. {_IF_NO_BOX}.")


def holds_lists(column: pa.ChunkedArray) -> bool:
    """Whether a column with a name such as `box` holds coordinates, and not the number of a carton."""
    return bool(pc.any(pc.match_substring_regex(column, r"\d\D+\d.*\d\D+\d.*[\])}]$|" + _LIST)).as_py())


def read_boxes(cells: Cells, source: Source, files: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Left, top, right and bottom, null in rows without a box; or nothing if the table has no boxes."""
    if cells.has("bbox"):
        columns, sized = _listed_numbers(cells), _form(cells, source) == "xywh"
    elif cells.has(*_CORNERS) or cells.has(*_SIZED):
        sized = cells.has(*_SIZED)
        columns = [cells.table[role] for role in (_SIZED if sized else _CORNERS)]
    else:
        return []
    sides = _numbers(cells, columns)
    if sized:
        sides[2:] = pc.add(sides[0], sides[2]), pc.add(sides[1], sides[3])
    if cells.has("x") and cells.headers["x"] == "x" and not source.options.keys() & {"box", *_SIZED}:
        _require_inside(cells, sides, files)

    empty = pc.or_(pc.less_equal(sides[2], sides[0]), pc.less_equal(sides[3], sides[1]))
    if not _keep_empty.get():
        advice = "Right must exceed left, and bottom must exceed top. `arcray data check` lists all such rows"
        cells.refuse(empty, f"an empty box. {advice}")
    fractions = pc.and_not(pc.less(pc.max_element_wise(*map(pc.abs, sides)), 2), empty)
    cells.refuse(fractions, f"a box in fractions of the image. Give it in pixels. {_IF_NO_BOX}")
    return sides


def _form(cells: Cells, source: Source) -> str:
    """How a list of four numbers is meant, which the numbers themselves cannot tell."""
    header = cells.headers["bbox"]
    form = source.options.get("box") or next((form for form in _FORMS if header.endswith(form)), None)
    if form is None:
        choices = ", or ".join(f"#box={form} for {meaning}" for form, meaning in _FORMS.items())
        raise UserError(
            f"{cells.path}: which form of box is in the column {header}? After the file's name, add {choices}; "
            "or #box= to use whole images. Several options follow one #, with commas between them."
        )
    return form


def _listed_numbers(cells: Cells) -> list[pa.ChunkedArray]:
    lists = cells.table["bbox"]
    found = pc.extract_regex(lists, _LIST)
    faulty = pc.and_not(found.is_null(), pc.match_substring_regex(lists, _BLANK_LIST))
    cells.refuse(faulty, f"a box that is not one list of four numbers, such as [0, 8, 32, 40]. {_IF_NO_BOX}")
    return [pc.struct_field(found, place).fill_null("") for place in range(4)]


def _numbers(cells: Cells, columns: Sequence[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    def everywhere(test: Callable[[pa.ChunkedArray], pa.ChunkedArray]) -> pa.ChunkedArray:
        return functools.reduce(pc.and_, map(test, columns))

    blank = everywhere(lambda column: pc.match_substring_regex(column, _BLANK))
    numeric = everywhere(lambda column: pc.match_substring_regex(column, _PIXELS))
    problem = f"a box that is not four numbers, such as 12 or 12.5, or all empty. {_IF_NO_BOX}"
    cells.refuse(pc.invert(pc.or_(blank, numeric)), problem)
    return [pc.if_else(blank, None, pc.replace_substring(column, ",", ".")).cast(pa.float64()) for column in columns]


def _require_inside(cells: Cells, sides: Sequence[pa.ChunkedArray], files: pa.ChunkedArray) -> None:
    """Refuse `x, y, width, height` if most stick out of their photos, as a place on a map and a photo's size do."""
    from arcray.datasets.decode import each_image, image_size  # loads OpenCV

    boxed = np.flatnonzero(sides[0].is_valid())
    rows = boxed[:: max(1, len(boxed) // _PROBES)].tolist()
    sizes = each_image([files[row].as_py() for row in rows], lambda data, _: image_size(data))
    probed = {row: size for row, size in zip(rows, sizes, strict=True) if not isinstance(size, BadImage)}
    outside = [row for row, size in probed.items() if not _lies_in([side[row].as_py() for side in sides], size)]
    if 2 * len(outside) > len(probed):
        headers, (width, height) = ", ".join(cells.headers[role] for role in _SIZED), probed[outside[0]]
        raise UserError(
            f"{cells.path}: are the columns {headers} a crop box? Most reach outside their photos, as in data row "
            f"{outside[0] + 1}, whose photo has {width} x {height} pixels. Give '{cells.path}#box=' to use whole "
            f"images, or '{cells.path}#box=xywh' to crop."
        )


def _lies_in(box: Sequence[float], size: tuple[int, int]) -> bool:
    """Either way round, as the photo may be stored on its side."""
    left, top, right, bottom = map(round, box)
    return min(left, top) >= 0 and any(right <= width and bottom <= height for width, height in (size, size[::-1]))
