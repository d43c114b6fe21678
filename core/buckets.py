"""Requests to S3 and Google Cloud Storage: one client a process, and retries that outlast an outage."""

import errno
import functools
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from arcray.core.errors import ArcrayError, UserError

_thread = threading.local()
_THREADS = 32
_LONGEST_PAUSE_S = 5
_PATIENCE = "ARCRAY_STORAGE_PATIENCE"
_EMULATOR = "STORAGE_EMULATOR_HOST"
_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_EC2_METADATA_DISABLED",
    _EMULATOR,
    _PATIENCE,
)
# Arrow gives the cause of a failure only as text.
_NO_BUCKET = re.compile(r"Error NO_SUCH_BUCKET|NoSuchBucket|InvalidBucketName|^Bucket .* not found")
_MISSING = re.compile(r"Error (NO_SUCH_KEY|RESOURCE_NOT_FOUND)|Status\(NOT_FOUND")
_REFUSED = re.compile(
    r"Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|MISSING_AUTHENTICATION_TOKEN)"
    r"|HTTP status (301|400|401|403)|Status\((PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT)|OAuth2 access token"
)
_CHECK = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}


class StorageError(ArcrayError):
    """The storage failed, not the file. It is no OSError, so that nobody takes it for a missing or bad file."""


def storage_environment() -> dict[str, str]:
    """The variables that workers need to reach the same storage as this process. They may hold secrets."""
    return {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)}


def buckets_in_use() -> bool:
    """Whether this process has made a request to any."""
    return _client.cache_info().currsize > 0


@functools.lru_cache(maxsize=32)
def _client(scheme: str, bucket: str, variables: tuple[tuple[str, str], ...]) -> Any:
    from pyarrow import fs

    settings = dict(variables)
    if scheme == "gs":
        protocol, _, host = settings.get(_EMULATOR, "").rpartition("://")
        emulator = {"anonymous": True, "scheme": protocol or "http", "endpoint_override": host} if host else {}
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=1), **emulator)
    endpoint = settings.get("AWS_ENDPOINT_URL_S3") or settings.get("AWS_ENDPOINT_URL")
    region = settings.get("AWS_REGION") or settings.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        access_key=settings.get("AWS_ACCESS_KEY_ID"),
        secret_key=settings.get("AWS_SECRET_ACCESS_KEY"),
        session_token=settings.get("AWS_SESSION_TOKEN"),
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        connect_timeout=10,
        request_timeout=30,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )


def request[R](scheme: str, key: str, action: Callable[[Any], R]) -> R:
    """`action(filesystem)`, repeated while the storage does not answer. `key` starts with the bucket.

    Raises FileNotFoundError only when the bucket says so, UserError when it refuses, and otherwise StorageError.
    """
    uri, bucket, settings = f"{scheme}://{key}", key.partition("/")[0], storage_environment()
    patience, started, pause = _patience(settings.get(_PATIENCE, "180")), time.monotonic(), 0.1
    while True:
        try:
            client = _client(scheme, bucket, tuple(settings.items()))
        except ValueError as error:
            raise UserError(f"Cannot reach {uri}: {error}. Check {_CHECK[scheme]}.") from error
        except OSError as error:
            failure = error
        else:
            try:
                return action(client)
            except OSError as error:
                failure = error
        reason = str(failure)
        if _NO_BUCKET.search(reason):
            raise _no_bucket(scheme, bucket) from failure
        if isinstance(failure, FileNotFoundError) or _MISSING.search(reason):
            require_bucket(scheme, bucket)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri) from failure
        if _REFUSED.search(reason):
            raise UserError(f"Access to {uri} was refused. Check {_CHECK[scheme]}. ({reason})") from failure
        if time.monotonic() - started > patience or any(event.is_set() for event in _callers_gone()):
            raise StorageError(
                f"The storage of {uri} did not answer for {patience:g} s. Run the same command again when it is back. "
                f"({reason})"
            ) from failure
        if pause == _LONGEST_PAUSE_S:
            _mention_outage(f"{scheme}://{bucket}", int(time.monotonic() // 60))
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # workers that failed together return apart
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def _patience(text: str) -> float:
    """A ValueError here would be taken for a damaged or missing file."""
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{_PATIENCE} is '{text}'; it must be a number of seconds.") from None


@functools.lru_cache(maxsize=8)
def _mention_outage(bucket: str, minute: int) -> None:
    """The cache makes this once a minute, however many threads are waiting."""
    from arcray.core.progress import say

    say(f"{bucket} does not answer; trying again.")


def _no_bucket(scheme: str, bucket: str) -> UserError:
    return UserError(f"The bucket {scheme}://{bucket} does not exist. Check its name, or create it.")


@functools.cache
def require_bucket(scheme: str, bucket: str) -> None:
    """The answer for a missing bucket is often the same as for a missing file."""

    def absent(client: Any) -> bool:
        try:
            return bool(client.get_file_info(bucket).type.name == "NotFound")
        except OSError as error:
            if _REFUSED.search(str(error)):  # credentials may cover only a folder of it
                return False
            raise

    if request(scheme, bucket, absent):
        raise _no_bucket(scheme, bucket)


def concurrently[T, R](action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`action` on each item, in order of the items. A request spends its time waiting, so many run at once."""
    gone = threading.Event()
    with ThreadPoolExecutor(
        _THREADS, initializer=setattr, initargs=(_thread, "gone", (*_callers_gone(), gone))
    ) as pool:
        try:
            return list(pool.map(action, items))
        finally:
            gone.set()  # after Ctrl-C or a failure, the other threads do not sit out an outage


def _callers_gone() -> tuple[threading.Event, ...]:
    return getattr(_thread, "gone", ())
