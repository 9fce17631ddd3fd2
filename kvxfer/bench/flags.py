"""What the benchmarks that run as `python -m` have in common."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any

from kvxfer.errors import FAILURES
from kvxfer.settings import TRANSPORTS
from kvxfer.workload.settings import PATTERNS


def at_least(low: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if (number := int(text)) < low:
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        return number

    return count


def reference_flags(name: str, about: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m kvxfer.bench.{name}", description=about)
    parser.add_argument("--transport", default="auto", choices=TRANSPORTS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--pattern", default="scattered", choices=PATTERNS)
    parser.add_argument("--json", action="store_true")
    return parser


def run(
    parser: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace], dict[str, Any]],
    lines: Callable[[dict[str, Any]], Iterable[str]],
) -> None:
    options = parser.parse_args()
    try:
        report = measure(options)
    except (*FAILURES, RuntimeError) as error:
        raise SystemExit(f"error: {error}") from None
    print(json.dumps(report) if options.json else "\n".join(lines(report)))
