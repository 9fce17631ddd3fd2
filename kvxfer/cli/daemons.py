"""The commands `decode`, `prefill` and `loopback`."""

from kvxfer.cli import logs
from kvxfer.cli.options import with_settings
from kvxfer.workload.settings import DecodeRunSettings, LoopbackSettings, PrefillRunSettings


@with_settings
def decode(settings: DecodeRunSettings) -> None:
    """Own a pool, and receive caches from any number of prefill clients until stopped."""
    logs.configure(settings.log_format, settings.log_level)
    from kvxfer.cli import report
    from kvxfer.daemon.node import Node
    from kvxfer.workload.checker import Checker

    if settings.socket:
        return _serve_programs(settings)
    with Node(settings) as node:
        node.save_trace()
        result = Checker(node, settings).run()
    report.show(result, settings.json)
    if settings.once:
        report.judge(result)


@with_settings
def prefill(settings: PrefillRunSettings) -> None:
    """Send a workload to a decode daemon, and report how fast it went.

    Geometry that is not given is taken from decode.
    """
    logs.configure(settings.log_format, settings.log_level)
    from kvxfer.cli import report
    from kvxfer.daemon.node import Node
    from kvxfer.workload.prefill import run_prefill

    if settings.socket:
        return _serve_programs(settings)
    with Node(settings) as node:
        node.save_trace()
        result = run_prefill(node, settings, report.Progress())
        if node.rank.number == 0:
            report.show(result, settings.json)
        node.stop.wait(settings.linger)
    report.judge(result, settings.min_gb_per_s)


@with_settings
def loopback(settings: LoopbackSettings) -> None:
    """Run decode and prefill as processes of this host."""
    logs.configure(settings.log_format, settings.log_level)
    from kvxfer.cli import report
    from kvxfer.workload.loopback import run_loopback

    result = run_loopback(settings, report.Progress())
    report.show(result, settings.json)
    report.judge(result, settings.min_gb_per_s)


def _serve_programs(settings: DecodeRunSettings | PrefillRunSettings) -> None:
    from kvxfer.daemon.node import Node
    from kvxfer.daemon.server import serve_programs

    with Node(settings) as node:
        node.save_trace()
        serve_programs(node)
