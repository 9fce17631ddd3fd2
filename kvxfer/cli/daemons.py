"""The commands `decode`, `prefill` and `loopback`."""

from kvxfer.cli.options import with_settings
from kvxfer.workload.settings import DecodeRunSettings, LoopbackSettings, PrefillRunSettings


@with_settings
def decode(settings: DecodeRunSettings) -> None:
    """Own a pool, and receive caches from any number of prefill clients until stopped."""
    from kvxfer.cli import report
    from kvxfer.daemon.node import Node
    from kvxfer.daemon.server import serve_programs
    from kvxfer.workload.checker import Checker

    with Node(settings) as node:
        node.save_trace()
        if settings.socket:
            return serve_programs(node)
        result = Checker(node, settings).run()
    report.show(result, settings.json)
    if settings.once:
        report.judge(result)


@with_settings
def prefill(settings: PrefillRunSettings) -> None:
    """Send a workload to a decode daemon, and report how fast it went.

    Geometry that is not given is taken from decode.
    """
    from kvxfer.cli import report
    from kvxfer.daemon.node import Node
    from kvxfer.daemon.server import serve_programs
    from kvxfer.workload.prefill import run_prefill

    with Node(settings) as node:
        node.save_trace()
        if settings.socket:
            return serve_programs(node)
        result = run_prefill(node, settings, report.Progress())
        if node.rank.number == 0:
            report.show(result, settings.json)
        node.stop.wait(settings.linger)
    report.judge(result, settings.min_gb_per_s)


@with_settings
def loopback(settings: LoopbackSettings) -> None:
    """Run decode and prefill as processes of this host."""
    from kvxfer.cli import report
    from kvxfer.workload.loopback import run_loopback

    result = run_loopback(settings, report.Progress())
    report.show(result, settings.json)
    report.judge(result, settings.min_gb_per_s)
