"""Sweeps as a picture: a column for each report, and a row for each concurrency."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvxfer.bench.transfer.tables import Row, size_name, title
from kvxfer.errors import SetupError

_COLOURS = {"kvxfer": "#0072b2", "checksum": "#56b4e9", "nixl": "#009e73", "mooncake": "#d55e00"}
_NAMES = {"checksum": "kvxfer with checksums", "nixl": "NIXL", "mooncake": "Mooncake"}
_FORMATS = (".png", ".svg", ".pdf")


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"a plot's name must end in {', '.join(_FORMATS)}, not {path.name!r}")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not importlib.util.find_spec("matplotlib"):
        raise SetupError("a plot needs matplotlib: pip install 'kvxfer[plot]'")


def draw(reports: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    levels = sorted({row["concurrency"] for report in reports for row in report["rows"]})
    figure = Figure((max(4.4 * len(reports), 7), 3.4 * len(levels) + 0.7), layout="constrained")
    grid = figure.subplots(len(levels), len(reports), squeeze=False)
    for column, report in enumerate(reports):
        for index, level in enumerate(levels):
            _panel(grid[index, column], report, level)
    legend = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    named = {name: line for name, line in legend.items() if not name.startswith("_")}
    figure.legend(named.values(), named, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def _panel(axes: Any, report: Row, level: int) -> None:
    rows = [row for row in report["rows"] if row["concurrency"] == level and row.get("verified")]
    if not rows:
        return axes.set_axis_off()  # type: ignore[no-any-return]
    for library, pattern in dict.fromkeys((row["library"], row["pattern"]) for row in rows):
        chosen = (row for row in rows if (row["library"], row["pattern"]) == (library, pattern))
        axes.plot(
            *zip(*sorted((row["fragment"], row["gb_per_s"]) for row in chosen), strict=True),
            "o-" if pattern == "scattered" else ".--",
            color=_COLOURS.get(library, "#cc79a7"),
            label=f"{_NAMES.get(library, library)}, {pattern}",
        )
    for name, limit in report["limits"].items():
        axes.axhline(limit, color="grey", linestyle=":", linewidth=1)
        axes.text(0.01, limit, name, transform=axes.get_yaxis_transform(), size=7, va="bottom")
    fragments = sorted({row["fragment"] for row in rows})
    axes.set(xscale="log", yscale="log", xlabel="fragment", ylabel="GB/s")
    axes.set_title(f"{title(report)}\n{level} x {size_name(report['transfer_bytes'])}", size=10)
    axes.set_xticks(fragments, map(size_name, fragments), size=8)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.margins(y=0.1)
    axes.grid(alpha=0.25)
