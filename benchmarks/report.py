"""Tables and a chart, drawn from a result file."""

from collections.abc import Container
from html import escape
from typing import Any

from benchmarks.systems import OURS, PEERS
from benchmarks.workloads import WORKLOADS

HEADLINE = ("solo", "burst", "chat")
_ROW, _LABEL, _PANEL = 20, 190, 220


def _rate(found: dict[str, Any], workload: str) -> float | None:
    return found.get(workload, {}).get("tokens_per_second")


def _best(systems: dict[str, Any], names: Container[str], kind: str, workload: str) -> float:
    """Among those on one type of file; or, for no type, among all of them."""
    rates = [0.0]
    for label, found in systems.items():
        name, _, own_kind = label.partition("@")
        if name in names and kind in ("", own_kind):
            rates.append(_rate(found, workload) or 0)
    return max(rates)


def _kinds(systems: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(label.partition("@")[2] for label in systems if "@" in label))


def tables(results: dict[str, Any]) -> str:
    lines = []
    for model, systems in results["models"].items():
        lines += [f"| {model.rpartition('/')[2]} | solo | burst | chat | ready, s | peak MB |"]
        lines += ["|---|---:|---:|---:|---:|---:|"]
        for name, found in systems.items():
            if any(workload in found for workload in HEADLINE):
                cells = [_rate(found, workload) for workload in HEADLINE]
                cells += [found["ready_seconds"], found.get("burst", {}).get("peak_megabytes")]
                lines.append(f"| {name} | " + " | ".join(str(cell or "") for cell in cells) + " |")
        for kind in [*_kinds(systems), ""]:
            ratios = []
            for workload in HEADLINE:
                ours, theirs = (_best(systems, side, kind, workload) for side in (OURS, PEERS))
                ratios.append(f"**{ours / theirs:.2f}x**" if ours and theirs else "")
            title = f"llmbus over the best peer, {f'on {kind}' if kind else 'at any width'}"
            lines.append(f"| **{title}** | {' | '.join(ratios)} | | |")
        lines.append("")
    return "\n".join(lines)


def staged_tables(results: dict[str, Any]) -> str:
    """Tokens a second on every workload that ran, and then how each stage ended."""
    rows: list[list[Any]] = []
    for model, systems in results["models"].items():
        ran = [name for name in WORKLOADS if any(name in found for found in systems.values())]
        rows += [[f"{model}{', shrunk' * results['shrunk']}", "path", "ready, s", *ran]]
        rows += [["---", "---", *["---:"] * (1 + len(ran))]]
        for name, found in systems.items():
            rates = [_rate(found, workload) for workload in ran]
            rows.append([name, found.get("path"), found.get("ready_seconds"), *rates])
        rows.append([])
    rows += [["stage", "seconds", "outcome"], ["---", "---:", "---"]]
    rows += [[name, end.get("seconds"), end["outcome"]] for name, end in results["stages"].items()]
    lines = (" | ".join("" if cell is None else str(cell) for cell in row) for row in rows)
    return "\n".join(line and f"| {line} |" for line in lines)


def chart(results: dict[str, Any]) -> str:
    parts, y = [], 0

    def text(x: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y + 14}" {style}>{escape(words)}</text>')

    for model, systems in results["models"].items():
        shown = {n: found for n, found in systems.items() if n.partition("@")[0] in OURS | PEERS}
        shown = {n: found for n, found in shown.items() if found.keys() & HEADLINE}
        y += 10
        text(8, model.rpartition("/")[2].removesuffix("-Instruct"), 'font-weight="bold"')
        for column, workload in enumerate(HEADLINE):
            text(_LABEL + column * _PANEL, f"{workload}, tokens a second", 'font-weight="bold"')
        for name, found in shown.items():
            y += _ROW
            text(8, name)
            for column, workload in enumerate(HEADLINE):
                x = _LABEL + column * _PANEL
                if rate := _rate(found, workload):
                    most = max(_rate(other, workload) or 0 for other in shown.values())
                    width = (_PANEL - 50) * rate / most
                    colour = "#1f6feb" if name.startswith("llmbus") else "#9aa4af"
                    box = f'x="{x}" y="{y + 3}" width="{width:.0f}" height="14" fill="{colour}"'
                    parts.append(f"<rect {box}/>")
                    text(x + width + 4, f"{rate:.0f}")
        y += _ROW + 6
    size = f'width="{_LABEL + 3 * _PANEL}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
