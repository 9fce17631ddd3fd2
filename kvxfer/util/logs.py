"""Logging from the middle of a step, which the program's own hooks must not cut short."""

import logging
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


class Shielded(logging.LoggerAdapter[logging.Logger]):
    """An exception from a record factory, a filter or a handler goes to stderr, and no further.

    Only Ctrl-C passes.
    """

    def log(  # type: ignore[override]
        self,
        level: int,
        msg: object,
        *args: object,
        exc_info: Any = None,
        extra: Mapping[str, object] | None = None,
    ) -> None:
        logger = self.logger
        try:
            if not logger.isEnabledFor(level):
                return
            error = sys.exception() if exc_info is True else exc_info
            raised: Any = error and (type(error), error, error.__traceback__)
            file, line, function, _ = logger.findCaller(stacklevel=2)
            record = logger.makeRecord(logger.name, level, file, line, msg, args, raised, function)
            vars(record).update(extra or {})  # `makeRecord` refuses what the factory has set
            logger.handle(record)
        except BaseException as failure:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if on_main_thread and isinstance(failure, KeyboardInterrupt):
                raise
            with suppress(Exception):
                if logging.raiseExceptions:
                    traceback.print_exc()
