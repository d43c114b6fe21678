"""What jobs share: opening any set of images, a log for Ray, and not waiting for Ray if the set is small."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import pyarrow as pa

from arcray.core.compute import Cluster, Compute
from arcray.core.errors import UserError
from arcray.core.storage import Location, PathLike, local_log
from arcray.datasets.blocks import Block, Blocks, load_in_threads
from arcray.datasets.manifest import Data
from arcray.datasets.sources import is_one_split, open_data, open_images

# Threads read this many in about the time that Ray takes to start.
RAY_IMAGES = 20_000


def open_any(spec: PathLike, seed: int) -> Data:
    """A data set, or failing that whatever `embed` takes, as images without a split."""
    try:
        return open_data(spec, seed)
    except UserError as error:
        try:
            images = open_images(spec)
        except UserError:
            raise error from None
        manifest = images.append_column("split", pa.nulls(len(images), pa.string()))
        return Data(None, manifest, notes=(f"These images can be embedded, but not trained on: {error}",))


def lost_its_splits(found: Data, data: PathLike) -> bool:
    """Whether `open_any` took labelled photos as plain images, though they are meant to be a data set."""
    manifest = found.manifest
    return manifest["split"].null_count > 0 and manifest["label"].null_count < len(manifest) and not is_one_split(data)


@contextmanager
def logged_session(
    compute: Compute, log: Location | None, images: Sequence[pa.ChunkedArray] = (), trials: int = 1
) -> Iterator[Cluster]:
    """A session whose log may be in a bucket."""
    from arcray.ray_jobs.cluster import session

    with (
        local_log(log) if log else nullcontext() as file,
        session(compute, file, images=images, trials=trials) as cluster,
    ):
        yield cluster


def load_all(
    blocks: Blocks, paths: pa.ChunkedArray, images: int, compute: Compute, log: Location | None
) -> Generator[Block, None, None]:
    """The blocks in order, which hold `images` of `paths`. Close the result."""
    if images < RAY_IMAGES:
        yield from load_in_threads(blocks.load, len(blocks))
        return
    from ray.exceptions import RayTaskError

    from arcray.ray_jobs.feed import explained, stream

    with logged_session(compute, log, [paths]):
        try:
            yield from stream(blocks)
        except RayTaskError as error:
            raise explained(error) from None
