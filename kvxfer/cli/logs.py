"""Log lines on stderr, plain or as JSON."""

import json
import logging
import os
from datetime import UTC, datetime

from kvxfer.errors import printable


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        named = {k: str(v) for k in ("transfer", "peer") if (v := getattr(record, k, None))}
        stack = self.formatException(record.exc_info) if record.exc_info else ""
        process = _process_name(record)
        if self._as_json:
            line = {"time": time, "level": level, "process": process, "message": message} | named
            return json.dumps(line | ({"exception": stack} if stack else {}))
        text = " ".join([message, *(f"{key}={value!r}" for key, value in named.items())])
        return f"{time} {process} {level}: {printable(text, 4000)}" + (stack and f"\n{stack}")


def _process_name(record: logging.LogRecord) -> str:
    if record.processName != "MainProcess":
        return str(record.processName)
    return f"kvxfer.{os.environ['RANK']}" if "RANK" in os.environ else "kvxfer"


def configure(log_format: str = "plain", level: str = "info") -> None:
    """Send kvxfer's logs to stderr, in place of wherever they went before."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json"))
    logger = logging.getLogger("kvxfer")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level.upper())
