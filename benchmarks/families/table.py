"""The table in docs/models.md. The page's text above the table is kept."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from .trial import PASSED, STEPS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARK = "<!-- `make models` writes what follows. -->"
_HEADINGS = ("Trains", "Exports", "Verifies in fp32", "Verifies in fp16", "Builds")
_LONGEST_CAUSE = 190

Results = dict[str, dict[str, str]]


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def _table(*headings: str) -> list[str]:
    return [_row(*headings), "|" + "---|" * len(headings)]


def _cause(outcomes: dict[str, str]) -> str:
    steps = defaultdict(list)
    for step in (step for step in STEPS if outcomes.get(step)):
        steps[re.split("; write an adapter|, the current sys.path", outcomes[step])[0]].append(step)
    return " ".join(
        f"*{', '.join(names)}:* {textwrap.shorten(cause, _LONGEST_CAUSE, placeholder='...')}"
        for cause, names in steps.items()
    )


def _count(families: Results, step: str) -> int:
    """A family with several rows counts once."""
    return len({name.split(" (")[0] for name in families if families[name].get(step) == PASSED})


def render(results: Results) -> str:
    libraries: dict[str, Results] = defaultdict(dict)
    for name, outcomes in sorted(results.items()):
        library, family = name.split("/", 1)
        libraries[library][family] = outcomes
    lines = _table("Library", "Families", *_HEADINGS)
    for library, families in libraries.items():
        total = len({name.split(" (")[0] for name in families})
        lines.append(_row(library, total, *(_count(families, step) for step in STEPS)))
    for library, families in libraries.items():
        lines += ["", f"## {library}", "", *_table("Family", *_HEADINGS, "Cause")]
        for family, outcomes in families.items():
            marks = ({None: "", PASSED: "yes"}.get(outcomes.get(step), "**no**") for step in STEPS)
            lines.append(_row(family, *marks, _cause(outcomes)))
    return "\n".join(lines) + "\n"


def write(results: Results) -> None:
    PAGE.write_text(f"{PAGE.read_text().split(MARK)[0]}{MARK}\n\n{render(results)}")
