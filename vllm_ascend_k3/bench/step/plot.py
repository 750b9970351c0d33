"""A report's groups as pairs of bars, in SVG."""

from xml.sax.saxutils import escape

from vllm_ascend_k3.bench.step.report import Report

MARK = "<!-- vllm-ascend-k3 bench step -->"
_COLOURS = {"stock": "#9aa0a6", "ours": "#1a73e8"}
_WIDTH, _LABELS, _BARS, _TOP, _ROW, _BAR = 760, 220, 470, 64, 30, 12


def svg(report: Report, title: str) -> str:
    rows = report["rows"]
    height = _TOP + _ROW * len(rows)
    scale = _BARS / max(row[f"{side}_us"] for row in rows for side in _COLOURS)
    parts = [
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        _text(8, 20, title, 'font-weight="bold"'),
    ]
    for index, (side, colour) in enumerate(_COLOURS.items()):
        x, total = _LABELS + 220 * index, f"{side}: {report[f'{side}_us'] / 1000:,.1f} ms, modelled"
        parts += [_bar(x, 34, _BAR, colour), _text(x + 18, 44, total)]
        for number, row in enumerate(rows):
            y, time_us = _TOP + _ROW * number + _BAR * index, row[f"{side}_us"]
            label = _text(_LABELS + time_us * scale + 4, y + 10, f"{time_us / 1000:,.2f}", 'font-size="11"')
            parts += [_bar(_LABELS, y, time_us * scale, colour), label]
    for number, row in enumerate(rows):
        parts.append(_text(_LABELS - 8, _TOP + _ROW * number + 16, row["group"], 'text-anchor="end"'))
    size = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, MARK, *parts, "</svg>"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR}" fill="{colour}"/>'
