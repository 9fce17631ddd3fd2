"""The command `doctor`."""

import json
import platform
from collections import Counter
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import typer

import kvxfer
from kvxfer.cli import logs
from kvxfer.cli.options import with_settings
from kvxfer.settings import CommandSettings
from kvxfer.util.fields import setting


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(CommandSettings):
    """Of `kvxfer doctor`, which waits less than a daemon does."""

    to: str | None = setting(None, "Also write to this running decode.", metavar="HOST:PORT")
    certify: bool = setting(False, "Prove RDMA to that decode, in about two minutes.")
    report: Path = setting(
        Path("kvxfer-certificate.json"), "Where --certify writes its report.", created=True
    )
    timeout: float = setting(30.0, "Seconds for a test write.", low=0.001)
    connect_timeout: float = setting(10.0, "Seconds to wait for the peer to answer.", low=0.001)


@with_settings
def doctor(settings: DoctorSettings) -> None:
    """Check this host's GPUs, NICs and memory, and make a test write on each transport.

    Exits with 1 if a check fails. Hardware that is absent fails only if a setting names it.
    """
    # The findings say all that the endpoints would log.
    logs.configure(settings.log_format, "debug" if settings.log_level == "debug" else "error")
    from kvxfer.doctor.checkup import examine

    findings = []
    for finding in examine(settings, settings.to, settings.certify):
        findings.append(finding)
        if not settings.json:
            print(f"{finding.status:<4}  {finding.name:<16}  {finding.detail}", flush=True)
            if finding.fix:
                print(f"{'':<24}fix: {finding.fix}", flush=True)
    counts = Counter(finding.status for finding in findings)
    result = {"ok": not counts["fail"], "checks": list(map(asdict, findings))}
    if settings.certify:
        result |= _circumstances(settings)
        settings.report.write_text(json.dumps(result, indent=2) + "\n")
    if settings.json:
        print(json.dumps(result))
    else:
        print("\n" + ", ".join(f"{counts[each]} {each}" for each in ("ok", "skip", "warn", "fail")))
        if settings.certify:
            print(f"the report is in {settings.report}")
    if counts["fail"]:
        raise typer.Exit(1)


def _circumstances(settings: DoctorSettings) -> dict[str, Any]:
    """A report is for passing on, so it has no secret, nor the name of the secret's file."""
    network = asdict(settings.network())
    return {
        "kvxfer": kvxfer.__version__,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "kernel": platform.release(),
        "network": {k: v for k, v in network.items() if k not in ("advertise", "socket_dir")},
    }
