"""What an export found."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .._onnx.compare import mention_flips
from .._onnx.tensors import spell

if TYPE_CHECKING:
    from ..runtime._checking.examining import Case, Failure

HOW_IT_RAN = {"none": "on stock ONNX Runtime", "all": "with our kernels"}


def describe_failure(failure: "Failure", kernels: str, case: "Case") -> str:
    if failure.overflows:
        return f'{failure.tensor} {failure.how}; use precision="bf16", or rescale it'
    message = f"output {failure.output} {failure.reason}, {HOW_IT_RAN[kernels]} at {case}"
    if failure.tensor:
        message += f"; the first difference is that {failure.tensor} {failure.how}"
    return message


@dataclass(frozen=True)
class Check:
    """One run of the file against the PyTorch model."""

    kernels: str
    """"all" with our library, "none" on stock ONNX Runtime."""
    shapes: dict[str, tuple[int, ...]]
    """Each input's shape."""
    error: float
    """The largest relative L2 error of any output."""
    tolerance: float
    """The error allowed."""
    flipped: int = 0
    """How many results of decisions, such as an argmax's, differed only through rounding."""

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {spell(shape)}" for name, shape in self.shapes.items())
        how = "our kernels" if self.kernels == "all" else "stock ONNX Runtime"
        result = f"error {self.error:.1e} (limit {self.tolerance:g}){mention_flips(self.flipped)}"
        return f"{how} at {shapes}: {result}"


@dataclass(frozen=True)
class Finding:
    """A rewrite and what it did, or a near miss and why it was left."""

    rule: str
    """The rewrite's name."""
    module: str
    """Where in the model it was found."""
    """The path of the module, which is empty for the model itself."""
    detail: str
    """What was done, or why nothing was."""

    def __str__(self) -> str:
        return f"{self.rule} in {self.module or 'the model'}: {self.detail}"


class Miss(Exception):
    """Why a rule leaves a place alone. The rule's driver makes a `Finding` of it."""


def summarized(findings: list[Finding]) -> list[str]:
    """One line for all that differ only in their module."""
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.rule, finding.detail].append(finding)
    return [
        f"{first.rule} in {len(rest) + 1} places, such as {first.module or 'the model'}: "
        f"{first.detail}"
        if rest
        else str(first)
        for first, *rest in groups.values()
    ]


@dataclass(frozen=True)
class ExportReport:
    """What `to_onnx` did."""

    path: Path
    """The file."""
    weights_path: Path | None
    """The file that holds the weights, if they are too large for the ONNX file."""
    opset: int
    """Its ONNX opset."""
    inputs: list[str]
    """The names of its inputs."""
    outputs: list[str]
    """The names of its outputs."""
    nodes: dict[str, int]
    """How many opgraft nodes there are of each type."""
    checks: list[Check]
    """Each run of the file against the model."""
    notes: list[str]
    """What could not be done or checked, and other things to know."""
    rewrites: list[Finding]
    """Each pattern that was replaced."""
    near_misses: list[Finding]
    """Each pattern that almost matched."""

    def __str__(self) -> str:
        nodes = ", ".join(f"{count} {kind}" for kind, count in self.nodes.items())
        lines = [f"{self.path}: opset {self.opset}, {nodes or 'no opgraft nodes'}"]
        if self.weights_path:
            lines.append(f"  weights are in {self.weights_path}")
        lines += [f"  rewrote {line}" for line in summarized(self.rewrites)]
        lines += [f"  left {line}" for line in summarized(self.near_misses)]
        lines += [f"  checked with {check}" for check in self.checks]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])
