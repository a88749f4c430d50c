"""Outcomes as a table and as a chart."""

from html import escape
from math import log

HEADINGS = ("job", "perdure", "against", "theirs", "ratio", "must", "aim", "syncs", "peak MB")
LEGEND = (
    "Medians, for one operation each. Of several peers, the best is shown. The last two columns "
    "give ours / theirs; the peak is that of the largest process, with its imports and inputs."
)
_TIMES = (("s", 1), ("ms", 1e-3), ("µs", 1e-6))
_SIZES = (("MB", 1e6), ("KB", 1e3), ("B", 1))
_UNITS = {"time": _TIMES, "stall": _TIMES, "syncs": (("", 1),), "rate": (("a second", 1),)}


def table(outcomes, markdown=False, judged=True):
    lines = [HEADINGS, *(_cells(outcome, judged) for outcome in outcomes)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    padded = (map(str.ljust, cells, widths) for cells in lines)
    if markdown:
        return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def summary(outcomes):
    measured = [each for each in outcomes if not each.problem]
    counts = []
    for name in ("must", "aim"):
        met = [each.meets(bound) for each in measured if (bound := getattr(each.row, name))]
        counts.append(f"{sum(met)} of {len(met)} {name}s")
    return f"Met {' and '.join(counts)}. Rows not measured: {len(outcomes) - len(measured)}."


def _cells(outcome, judged):
    row, sides = outcome.row, (outcome.ours, outcome.theirs)
    if outcome.problem:
        why = type(outcome.problem).__name__ if outcome.has_failed else str(outcome.problem)
        return (row.job, "FAILED" if outcome.has_failed else "skipped", why, *[""] * 6)

    def target(bound):
        if bound is None:
            return ""
        verdict = ("met" if outcome.meets(bound) else "MISSED") if judged else ""
        return f"{'≤' if row.at_most else '≥'} {bound:g} {verdict}".strip()

    def both(figure, unit=1):
        return " / ".join(_number(side[figure] / unit) for side in sides if figure in side)

    ours, theirs = (_amount(side[row.figure], row.figure) if side else "" for side in sides)
    targets = target(row.must), target(row.aim)
    costs = both("syncs"), both("memory", 1e6)
    return (row.job, ours, outcome.rival, theirs, _ratio(outcome), *targets, *costs)


def _ratio(outcome):
    if not outcome.rival:
        return ""
    if outcome.row.at_most:
        return f"{outcome.score:.2f}x theirs"
    ours, theirs = outcome.ours[outcome.row.figure], outcome.theirs[outcome.row.figure]
    if not (ours and theirs):
        return "lost in noise"
    better, worse = ("faster", "SLOWER") if outcome.row.figure == "time" else ("less", "MORE")
    return f"{outcome.score:.2f}x {better}" if ours <= theirs else f"{ours / theirs:.2f}x {worse}"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2):.3g}"


def _amount(value, figure):
    units = _UNITS.get(figure, _SIZES)
    name, size = next((unit for unit in units if value >= unit[1]), units[-1])
    return f"{_number(value / size)} {name}".strip()


# Mid tones on no background, which read on light and dark pages alike.
_INK, _AHEAD, _BEHIND = "#757e8a", "#2f9e77", "#d9673b"
_LEFT, _SPAN, _TOP, _PITCH = 330, 380, 44, 40


def chart(outcomes):
    """An SVG with a bar for each race against a peer, from 1x to our ratio."""
    races = [
        each
        for each in outcomes
        if each.rival and each.row.figure == "time" and not (each.row.at_most or each.row.floor)
    ]
    scores = [each.score or 0.01 for each in races]
    low, high = min([1, *scores]), max([2, *scores])
    bottom = _TOP + _PITCH * len(races)

    def x(ratio):
        return round(_LEFT + _SPAN * log(ratio / low) / log(high / low), 1)

    def text(left, y, words, style=""):
        return f'<text x="{left}" y="{y}" {style}>{escape(words)}</text>'

    title = "How many times faster perdure is than the best peer (log scale)"
    parts = [f"<title>{title}</title>", text(10, 22, title, 'font-size="16" font-weight="600"')]
    for tick in (tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= tick <= high):
        stroke = f'stroke="{_INK}" stroke-opacity="{1 if tick == 1 else 0.25}"'
        parts.append(f'<path d="M{x(tick)} {_TOP}V{bottom}" {stroke}/>')
        parts.append(text(x(tick), bottom + 18, f"{tick}x", 'text-anchor="middle" font-size="12"'))
    for place, (race, score) in enumerate(zip(races, scores, strict=True)):
        y, colour = _TOP + _PITCH * place, _AHEAD if score >= 1 else _BEHIND
        parts += [
            text(10, y + 17, race.row.job, 'font-weight="600"'),
            text(10, y + 32, f"against {race.rival}", 'font-size="12"'),
            f'<path d="M{x(1)} {y + 20}H{x(score)}" stroke="{colour}" stroke-width="20"/>',
            text(x(max(score, 1)) + 8, y + 25, f"{score:.3g}x", 'font-weight="600"'),
        ]
    size = f'viewBox="0 0 780 {bottom + 28}" width="780"'
    font = f'font-family="system-ui, sans-serif" font-size="14" fill="{_INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>'
    return "\n".join([opening, *parts, "</svg>\n"])
