"""Tar and Parquet shards as other tools write them."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from arcray.core.storage import atomic_file
from tests.datasets.photos import picture


def jpeg(seed, size=(48, 36), **options):
    file = io.BytesIO()
    picture(seed, size).save(file, "JPEG", **options)
    return file.getvalue()


def put(path, content):
    with atomic_file(path) as draft:
        draft.write_bytes(content)


def write_tar(path, members, mode="w"):
    with atomic_file(path) as draft, tarfile.open(draft, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_parquet(path, columns, classes=None, group=100):
    features = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
    table = pa.table(columns, metadata={"huggingface": json.dumps(features)} if classes else None)
    with atomic_file(path) as draft:
        pq.write_table(table, draft, row_group_size=group)
    return path
