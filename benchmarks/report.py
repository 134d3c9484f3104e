"""Rows, their targets, and how they are shown: as a table, as JSON and as a chart."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .timing import LIMITS, Timing


@dataclass
class Target:
    """Either ours / rival <= `at_most`, or rival / ours >= `at_least`."""

    rival: str
    at_most: float | None = None
    at_least: float | None = None
    allowance: float = 0.0  # seconds taken off ours
    of: str = "seconds"  # or "peak"

    def judge(self, timings: dict[str, Timing]) -> dict[str, Any]:
        ours, theirs = (getattr(timings[name], self.of) for name in ("ours", self.rival))
        if self.at_most:
            what = "time" if self.of == "seconds" else "memory"
            met, ratio = ours - self.allowance <= self.at_most * theirs, ours / max(theirs, 1e-12)
            text = f"{ratio:.2f} x the {what} of {self.rival}, target <= {self.at_most:.3g}"
        else:
            met, ratio = theirs / ours >= (self.at_least or 0), theirs / ours
            text = f"{ratio:.2f} x as fast as {self.rival}, target >= {self.at_least}"
        return vars(self) | {"ratio": ratio, "met": met, "text": text}


@dataclass
class Row:
    name: str
    timings: dict[str, Timing]
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_json(self, group: str) -> dict[str, Any]:
        ours = self.timings["ours"].seconds
        return {
            "group": group,
            "name": self.name,
            "rivals": {
                name: each._asdict() | {"ratio": each.seconds / ours}
                for name, each in self.timings.items()
            },
            "targets": [
                each.judge(self.timings) for each in self.targets if each.at_most or each.at_least
            ],
            "notes": self.notes,
        }


HEADER = f"{'':32}{'median':>12}{'spread':>8}{'/ ours':>8}{'peak':>10}"


def table(row: dict[str, Any]) -> str:
    lines = [row["name"]]
    for name, each in row["rivals"].items():
        peak = f"{each['peak'] / 2**20:.0f} MiB" if each["peak"] else ""
        lines.append(
            f"  {name:30}{each['seconds'] * 1e3:9.4g} ms"
            f"{each['spread']:8.0%}{each['ratio']:8.2f}{peak:>10}"
        )
    lines += [f"  {'met' if each['met'] else 'MISSED'}: {each['text']}" for each in row["targets"]]
    return "\n".join(lines + [f"  {note}" for note in row["notes"]])


def overview(rows: dict[str, list[dict[str, Any]]]) -> str:
    """A line for each target, and a column for each instruction set that the rows ran with."""
    cells: dict[str, str] = {}
    for row in itertools.chain(*rows.values()):
        for target in row["targets"]:
            limit = (
                f"<= {target['at_most']:.3g}" if target["at_most"] else f">= {target['at_least']}"
            )
            name = f"{row['name']}: {limit} x {target['rival']}, in {target['of']}"
            verdict = "" if target["met"] else "MISSED"
            cells[name] = cells.get(name, "") + f"{target['ratio']:8.2f} {verdict:7}"
    header = "".join(f"{name:>8}{'':8}" for name in rows)
    return "\n".join([header, *(f"{cell:{len(header)}}{name}" for name, cell in cells.items())])


def chart(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    """One bar for each row: our speed over that of its fastest peer."""
    import matplotlib
    from matplotlib.figure import Figure

    bars = []
    for row in rows:
        peers = {
            name: each["ratio"]
            for name, each in row["rivals"].items()
            if "ours" not in name and name not in LIMITS
        }
        if peers:
            bars.append((row["name"], *min(peers.items(), key=lambda peer: peer[1])))
    figure = Figure(figsize=(10, 1.2 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for *_, ratio in bars]
    colours = ["#2a6f97" if ratio >= 1 else "#c8553d" for ratio in ratios]
    axes.barh(range(len(bars)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, (_, peer, ratio) in enumerate(bars):
        axes.annotate(
            f"{ratio:.2f} x {peer}",
            (max(ratio, 1), place),
            (4, 0),
            textcoords="offset points",
            va="center",
            size=8,
        )
    axes.set_xscale("log", base=2)
    axes.set_yticks(range(len(bars)), [name for name, *_ in bars], size=8)
    axes.set(
        xlim=(min([0.7, *ratios]), 6 * max([1, *ratios])),
        ylim=(len(bars), -1),
        xlabel="Our speed over that of the fastest peer",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, size=10)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
