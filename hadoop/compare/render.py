"""Turns saved results into Markdown tables and an SVG bar chart."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from .plan import MIB, ROWS

HEADER = """\
| Workload | Hadoop | ringmerge | Faster | CPU, Hadoop / ringmerge | Less CPU \
| Peak RSS, MiB | Scratch, MiB | Server alone |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""

JOBS_HEADER = """\
Whole jobs, with both halves of the plugin:

| Job | Runner | CPU: ringmerge | Hadoop's defaults | Tuned Hadoop \
| Wall: ringmerge | Hadoop's defaults | Tuned Hadoop |
|---|---|--:|--:|--:|--:|--:|--:|"""


def _sections(results: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    for row in ROWS:
        if chosen := [result for result in results if result["row"] == row.name]:
            yield row.title, chosen


def _ratio(result: Any, measure: str) -> float:
    return float(result["hadoop"][measure] / result["ringmerge"][measure])


def _line(result: Any) -> str:
    theirs, ours = result["hadoop"], result["ringmerge"]
    cells = [
        result["workload"]["name"],
        f"{theirs['wall_s']:.2f} s",
        f"{ours['wall_s']:.2f} s",
        f"**{_ratio(result, 'wall_s'):.1f}x**",
        f"{theirs['cpu_s']:.2f} / {ours['cpu_s']:.2f} s",
        f"{_ratio(result, 'cpu_s'):.1f}x",
        *(
            f"{theirs[size] / MIB:.0f} / {ours[size] / MIB:.0f}"
            for size in ("peak_rss_bytes", "scratch_bytes_written")
        ),
        f"{result['discard_s']:.2f} s",
    ]
    return f"| {' | '.join(cells)} |"


def _job_line(result: Any) -> str:
    cells = [result["job"], result["runner"]]
    for figure in ("cpu_s", "wall_s"):
        ours, *theirs = (result[side][figure] for side in ("ringmerge", "default", "tuned"))
        cells += [f"{ours:.1f} s", *(f"{time:.1f} s, **{time / ours:.1f}x**" for time in theirs)]
    return f"| {' | '.join(cells)} |"


def markdown(saved: Any) -> str:
    """Make one table for each measured `Row`, one for whole jobs, and a line about the machine."""
    lines = []
    for title, results in _sections(saved["results"]):
        lines += [f"{title}:", "", HEADER, *map(_line, results)]
        if len(results) > 1:
            wall, cpu = (geometric_mean(_ratio(r, m) for r in results) for m in ("wall_s", "cpu_s"))
            lines.append(f"| Geometric mean | | | **{wall:.1f}x** | | {cpu:.1f}x | | | |")
        lines.append("")
    if saved.get("jobs"):
        lines += [JOBS_HEADER, *map(_job_line, saved["jobs"]), ""]
    machine = "{cores} cores of {cpu}, Linux {kernel}, {java}".format(**saved["machine"])
    return "\n".join([*lines, f"{machine}. Scale {saved['scale']:g}. All digests matched."])


def svg(saved: Any) -> str:
    """Draw each result's speedup over Hadoop as a bar. A dashed line marks 1x."""
    left, step, width = 80, 26, 720
    unit = 440 / max([1, *(_ratio(result, "wall_s") for result in saved["results"])])
    y = 28
    parts = [f'<text x="16" y="{y}" font-size="17">Times faster than tuned Hadoop (dashed)</text>']
    for title, results in _sections(saved["results"]):
        y += step + 8
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{title}</text>')
        for result in results:
            y += step
            ratio = _ratio(result, "wall_s")
            times = f"{result['hadoop']['wall_s']:.1f} s to {result['ringmerge']['wall_s']:.2f} s"
            end = left + ratio * unit
            parts += [
                f'<text x="16" y="{y}">{result["workload"]["name"]}</text>',
                f'<path d="M{left} {y - 5}H{end:.1f}" stroke="#7db4e6" stroke-width="20"/>',
                f'<path d="M{left + unit:.1f} {y - 17}v24" stroke="#000" stroke-dasharray="3"/>',
                f'<text x="{end + 8:.1f}" y="{y}">{ratio:.1f}x, {times}</text>',
            ]
    size = f'width="{width}" height="{y + 20}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 14px sans-serif">',
            f'<rect {size} fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
