"""Sends what Ray prints to a log file, so that the terminal shows only arcray's own progress."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ray._private.ray_logging import global_worker_stdstream_dispatcher

_LOGGERS = ("ray", "ray.data", "ray.train", "ray.tune")


@contextmanager
def driver_logs_to(log_file: Path | None) -> Iterator[None]:
    """With no file the lines are dropped; Ray's session folder keeps its own copy."""
    if log_file is not None:
        log_file.parent.mkdir(parents=True, exist_ok=True)
    with closing(logging.FileHandler(log_file or os.devnull, encoding="utf-8")) as handler:
        before = [(logger, logger.handlers, logger.propagate) for logger in map(logging.getLogger, _LOGGERS)]
        for logger, _, _ in before:
            logger.handlers, logger.propagate = [handler], False
        try:
            yield
        finally:
            for logger, handlers, propagate in before:
                logger.handlers, logger.propagate = handlers, propagate


def log_worker_output() -> None:
    """Route the lines that workers print through the `ray` logger. Call it after `ray.init`."""

    def log(batch: dict[str, Any]) -> None:
        for line in batch.get("lines", ()) if batch.get("pid") != "autoscaler" else ():
            logging.getLogger("ray").warning("(pid %s) %s", batch.get("pid"), line)

    global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
    global_worker_stdstream_dispatcher.add_handler("ray_print_logs", log)
