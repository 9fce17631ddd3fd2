"""The command line. Commands import what is heavy when they run, so that `--help` is quick."""

import logging
import sys

from kvxfer.errors import FAILURES


def main() -> None:
    """Run the command in `sys.argv`. Exits with 2 for bad input, and 1 for any other failure."""
    from kvxfer.cli import fastdeploy, logs
    from kvxfer.cli.app import app

    logs.configure()
    try:
        app(fastdeploy.translate(sys.argv[1:]), prog_name="kvxfer")
    except FAILURES as error:
        log = logging.getLogger("kvxfer")
        log.error("%s", str(error) or repr(error), exc_info=log.isEnabledFor(logging.DEBUG))
        sys.exit(2 if isinstance(error, ValueError) else 1)
