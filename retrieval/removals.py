"""The rule that keeps an update from emptying a gallery by accident."""

import pyarrow as pa

from arcray.core.errors import UserError
from arcray.retrieval.arrays import examples, positions, text

_LARGE_SHARE = 0.1
_FEW = 10


def removed_images(before: pa.Table, after: pa.Table) -> pa.Table:
    """The images of `before`, each once, that `after` has neither by `id` nor by `path`."""
    for column in ("path", "id"):
        if len(before):
            before = before.filter(positions(before[column], text(after[column])) < 0)
    return before.take(positions(before["id"].unique(), text(before["id"])))


def check_removal(gallery: object, removed: pa.Array, held: int, cause: str) -> None:
    """Refuse to remove over a tenth of the `held` images. Ten or fewer may go, unless they are most of them."""
    if len(removed) > held / 2 or len(removed) > max(_FEW, _LARGE_SHARE * held):
        raise UserError(
            f"This would remove {len(removed):,} of the {held:,} images in {gallery} ({examples(removed)}), so it "
            f"stays as it is. {cause} If they are meant to go, add --allow-removal."
        )
