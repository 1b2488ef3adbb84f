"""When one array of a checkpoint fails, Orbax closes its event loop with the reads of all others under way.

Each then prints a traceback, from another thread or when it is collected, and they bury the error that is raised.
"""

import functools
import inspect
import logging
import sys
import warnings
from typing import Any


@functools.cache
def silence_abandoned_reads() -> None:
    """For the rest of the process, since nothing tells when the last has ended. All else is still shown."""
    show = sys.unraisablehook
    sys.unraisablehook = lambda failure: None if _is_abandoned(failure) else show(failure)
    logging.getLogger("asyncio").addFilter(lambda record: not _is_about_a_read(record.getMessage()))
    warnings.filterwarnings("ignore", r"coroutine '.*_background_load' was never awaited")


def _is_abandoned(failure: Any) -> bool:
    if inspect.iscoroutine(failure.object):
        return "/orbax/" in failure.object.cr_code.co_filename
    return failure.object is None and str(failure.exc_value) == "Event loop is closed"  # TensorStore's callback


def _is_about_a_read(message: str) -> bool:
    return "/orbax/" in message or "OCDBT database" in message
