"""What an experiment was asked for, and what it prints and writes."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure

from pyro_disco.experiments.estimates import Estimate
from pyro_disco.runtime.files import write_atomically

Scale = Literal["quick", "default", "long", "paper"]
Cell = Estimate | float | int | str | None
Rows = Mapping[str, Mapping[str, Cell]]
_CLEAR = 2  # standard errors


@dataclass
class Report:
    """Everything is printed as it comes, and ``results.json`` is kept up to date, so a stopped run
    loses nothing.
    """

    name: str
    scale: Scale
    seed: int
    folder: Path
    data: str = ""
    is_original: bool = False
    reductions: list[str] = field(default_factory=list)
    tables: list[dict[str, Any]] = field(default_factory=list)
    findings: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def start(self, data: str, is_original: bool, **sizes: tuple[Any, Any]) -> None:
        """Name the data.

        Each of ``sizes`` is a pair: what this run uses, and what the full protocol does.
        """
        self.data = data
        self.is_original = is_original
        self.reductions = [
            f"{name.replace('_', ' ')} {size} (in full: {full or 'all'})"
            for name, (size, full) in sizes.items()
            if size != full
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        print(f"# {self.name}\n\nReduced: {'; '.join(self.reductions) or 'nothing'}.", flush=True)

    @staticmethod
    def against(sizes: Any, full: Any) -> dict[str, tuple[Any, Any]]:
        """Two named tuples of sizes, paired for :meth:`start`."""
        return dict(zip(sizes._fields, zip(sizes, full, strict=True), strict=True))

    def table(self, title: str, rows: Rows, published: Rows | None = None, digits: int = 1) -> None:
        published = published or {}
        is_comparable = self.is_original and not self.reductions
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        lines = [["", *columns]]
        for name, row in rows.items():
            lines.append(
                [
                    name,
                    *(_text(row.get(c), published.get(name, {}).get(c), digits) for c in columns),
                ]
            )
        caption = f"Data: {self.data}."
        if published:
            caveat = (
                ""
                if is_comparable
                else f", from {'larger sizes' if self.is_original else 'other data'}"
            )
            ending = "." if is_comparable else ", and not comparable."
            caption += f" In brackets: the paper's figures{caveat}{ending}"
        print(f"\n## {title}\n\n{caption}\n\n{_markdown(lines)}", flush=True)
        self.tables.append(
            {"title": title, "rows": rows, "paper": published, "comparable": is_comparable}
        )
        self.write()

    def finding(self, claim: str, margin: Estimate, *, allows_ties: bool = False) -> None:
        """Judge one of the paper's claims by a paired difference that is positive if it holds."""
        is_clear = abs(margin.value) > _CLEAR * margin.stderr
        if self.scale == "quick":
            verdict = "is not judged by a quick run"
        elif is_clear:
            verdict = "holds" if margin.value > 0 else "does not reproduce"
        else:
            verdict = "is not contradicted" if allows_ties else "does not show above the noise"
        where = "" if self.is_original else " on this stand-in data"
        print(f"\n- {claim}: {verdict}{where} (margin {margin:.3g}).", flush=True)
        self.findings.append({"claim": claim, "verdict": verdict, "margin": margin})
        self.write()

    def figure(self, name: str, figure: Figure) -> None:
        figure.supxlabel(f"Data: {self.data}", fontsize=8, color="0.35")
        figure.savefig(self.folder / f"{name}.png", dpi=110)

    def write(self) -> None:
        contents = {name: value for name, value in vars(self).items() if name != "folder"}
        write_atomically(
            self.folder / "results.json", json.dumps(_plain(contents), indent=1).encode()
        )


def _text(cell: Cell, published: Cell, digits: int) -> str:
    if cell is None or (isinstance(cell, Estimate) and math.isnan(cell.value)):
        text = "–"
    else:
        text = str(cell) if isinstance(cell, str | int) else f"{cell:.{digits}f}"
    return text if published is None else f"{text} [{published}]"


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in ruled)


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Estimate):
        value = {"value": value.value, "stderr": value.stderr}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
