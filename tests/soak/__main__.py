"""Run transfers between several processes under random faults, and check every one.

Prints one JSON object, and exits with 1 if anything was wrong, hung or leaked.
"""

import argparse
import json
import signal
import sys

from tests.soak.supervisor import Soak


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    add = parser.add_argument
    add("--transport", choices=("shm", "tcp", "rdma", "cuda-ipc"), default="shm")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="of the pools")
    add("--transfers", type=int, default=100_000)
    add("--faults", type=int, default=200, help="of all kinds together")
    add("--seed", type=int, default=0)
    add("--patience", type=float, default=1, help="seconds for a deadline; all waits scale with it")
    add(
        "--no-fencing",
        dest="fencing",
        action="store_false",
        help="the control, which must fail: a failed transfer frees its blocks and stops nothing",
    )
    options = parser.parse_args()
    if options.transfers < 5 or options.faults < 0 or not options.patience >= 1:
        parser.error("needs --transfers >= 5, --faults >= 0 and --patience >= 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no stopped worker is left
    report = Soak(options).run()
    print(json.dumps(report))
    return int(not report["passed"])


if __name__ == "__main__":
    sys.exit(main())
