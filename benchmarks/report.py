"""Tables and a chart, drawn from a result file."""

from html import escape
from typing import Any

from benchmarks.systems import PEERS

HEADLINE = ("solo", "burst", "chat")
_ROW, _LABEL, _PANEL = 20, 130, 220


def _rate(found: dict[str, Any], workload: str) -> float | None:
    return found.get(workload, {}).get("tokens_per_second")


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
        ratios = []
        for workload in HEADLINE:
            best = max(_rate(systems.get(peer, {}), workload) or 0 for peer in PEERS)
            ours = _rate(systems.get("llmbus", {}), workload)
            ratios.append(f"**{ours / best:.2f}x**" if ours and best else "")
        lines += [f"| **llmbus over the best peer** | {' | '.join(ratios)} | | |", ""]
    return "\n".join(lines)


def chart(results: dict[str, Any]) -> str:
    parts, y = [], 0

    def text(x: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y + 14}" {style}>{escape(words)}</text>')

    for model, systems in results["models"].items():
        shown = {name: found for name, found in systems.items() if name in ("llmbus", *PEERS)}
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
                    colour = "#1f6feb" if name == "llmbus" else "#9aa4af"
                    box = f'x="{x}" y="{y + 3}" width="{width:.0f}" height="14" fill="{colour}"'
                    parts.append(f"<rect {box}/>")
                    text(x + width + 4, f"{rate:.0f}")
        y += _ROW + 6
    size = f'width="{_LABEL + 3 * _PANEL}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
