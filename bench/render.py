"""Usage: render.py RESULTS DOCS

Reads RESULTS, the output of a full `make bench`. Writes the chart DOCS/performance.svg, and regenerates each
block of DOCS/performance.md between `<!-- figures: SCENARIO... -->` and `<!-- end -->`.
"""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

GENERATED_BLOCK = re.compile(r"(<!-- figures: ([a-z_ ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
GRID_SCENARIOS = {"interfaces", "payloads", "clients"}


@dataclass
class Measurement:
    """One row of the results file, which bench/load/report.c writes."""

    scenario: str
    figure: str
    unit: str
    value: str
    baseline: str
    target_ratio: str
    against: str
    value_text: str
    baseline_text: str
    ratio_text: str
    target_text: str
    verdict: str

    @property
    def ratio(self) -> float:
        return float(self.value) / float(self.baseline)

    @property
    def target(self) -> float:
        return float(self.target_ratio)


def read_results(path: Path) -> tuple[dict[str, str], list[Measurement]]:
    lines = path.read_text(encoding="utf-8").splitlines()
    run = dict(line[2:].split("\t") for line in lines if line.startswith("# "))
    if run.get("complete") != "yes":
        sys.exit(f"{path} is from a run that was shortened, interrupted or failed: run `make bench`")
    rows = csv.DictReader((line for line in lines if not line.startswith("# ")), delimiter="\t")
    return run, [Measurement(**row) for row in rows]


def format_symbols(text: str) -> str:
    text = text.replace("<=", "≤").replace(">=", "≥")
    text = re.sub(r"(?<=\d) us\b", " µs", text)
    return re.sub(r"(?<=\d)x", "×", text)


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    """Omits each column that is empty in all rows."""
    column_indexes = [i for i in range(len(header)) if any(row[i] for row in rows)]
    rule = ["---"] + ["--:"] * (len(header) - 1)
    lines = ("| " + " | ".join(row[i] for i in column_indexes) + " |\n" for row in [header, rule, *rows])
    return re.sub(r"--[a-z][a-z-]*( \w+)?", r"`\g<0>`", format_symbols("".join(lines)))


def format_list_table(measurements: list[Measurement]) -> str:
    def format_baseline(measurement: Measurement) -> str:
        is_direct = measurement.against in ("", "direct")
        return (
            measurement.baseline_text if is_direct else f"{measurement.baseline_text} ({measurement.against})"
        )

    verdicts = {"": "", "met": "yes", "MISSED": "**no**"}
    is_all_direct = all(measurement.against in ("", "direct") for measurement in measurements)
    return format_markdown_table(
        ["", "Measured", "Direct" if is_all_direct else "Baseline", "Ratio", "Target", "Met"],
        [
            [m.figure, m.value_text, format_baseline(m), m.ratio_text, m.target_text, verdicts[m.verdict]]
            for m in measurements
        ],
    )


def format_grid_table(measurements: list[Measurement]) -> str:
    """Formats measurements named "ROW: COLUMN". A cell shows its baseline if it differs from the row's."""
    rows: dict[str, dict[str, Measurement]] = {}
    for measurement in measurements:
        row, column = measurement.figure.split(": ")
        rows.setdefault(row, {})[column] = measurement

    def format_cells(row: list[Measurement]) -> Iterator[str]:
        yield row[0].baseline_text
        for measurement in row:
            baseline_suffix = (
                "" if measurement.baseline == row[0].baseline else f" of {measurement.baseline_text}"
            )
            yield f"{measurement.value_text} ({measurement.ratio_text}{baseline_suffix})"

    columns = list(next(iter(rows.values())))
    return format_markdown_table(
        ["", "direct", *columns],
        [[name, *format_cells([row[column] for column in columns])] for name, row in rows.items()],
    )


def format_summary(run: dict[str, str], measurements: list[Measurement]) -> str:
    verdicts = [measurement.verdict for measurement in measurements if measurement.verdict]
    return (
        f"All measurements are from one `make bench` run of mcpool {run['version']} on {run['date']}: "
        f"{run['machine']}. {verdicts.count('met')} of {len(verdicts)} targets are met.\n\n"
        "![Measured ratios to a direct connection, each with its target](performance.svg)\n"
    )


def rewrite_page(page: str, run: dict[str, str], measurements: list[Measurement]) -> str:
    def render_block(block: re.Match[str]) -> str:
        names = set(block[2].split())
        selected = [measurement for measurement in measurements if measurement.scenario in names]
        if names == {"summary"}:
            content = format_summary(run, measurements)
        else:
            content = format_grid_table(selected) if names <= GRID_SCENARIOS else format_list_table(selected)
        return f"{block[1]}\n{content}\n{block[3]}"

    page_scenarios = {name for block in GENERATED_BLOCK.finditer(page) for name in block[2].split()} - {
        "summary"
    }
    if unmatched := page_scenarios ^ {measurement.scenario for measurement in measurements}:
        sys.exit(f"scenarios missing from the page or the results: {', '.join(sorted(unmatched))}")
    return GENERATED_BLOCK.sub(render_block, page)


WIDTH, MARGIN, BARS_LEFT, BARS_WIDTH, ROW_HEIGHT = 900, 20, 380, 340, 24
TEXT_COLOR, MUTED_COLOR, MET_COLOR, MISSED_COLOR = "#1f2328", "#6e7781", "#2f6fb5", "#d1731f"


@dataclass
class Panel:
    title: str
    includes: Callable[[Measurement], bool]
    is_inverted: bool = False  # bars show baseline / value instead of value / baseline

    def get_bar_length(self, ratio: float) -> float:
        return 1 / ratio if self.is_inverted else ratio


PANELS = [
    Panel(
        "Latency as a multiple of direct: shorter is better",
        lambda m: m.scenario == "calls" and m.unit == "ns",
    ),
    Panel(
        "Calls per second on one shared server, relative to one server per client: longer is better",
        lambda m: m.scenario == "calls" and m.unit == "1/s",
    ),
    Panel(
        "Real servers, reduction factor relative to direct: longer is better",
        lambda m: m.scenario in ("startup", "adk", "many_hosts"),
        is_inverted=True,
    ),
]


def format_svg_text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(format_symbols(content))}</text>'


def format_svg_rectangle(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{color}"/>'


def draw_panel(panel: Panel, measurements: list[Measurement], top: int) -> Iterator[str]:
    scale = BARS_WIDTH / max(
        1, *(panel.get_bar_length(ratio) for m in measurements for ratio in (m.ratio, m.target))
    )

    yield format_svg_text(MARGIN, top + 16, panel.title, 'font-weight="bold" font-size="14"')
    for row, measurement in enumerate(measurements, start=1):
        y, length = top + row * ROW_HEIGHT, panel.get_bar_length(measurement.ratio)
        yield format_svg_text(BARS_LEFT - 10, y + 16, measurement.figure, 'text-anchor="end"')
        yield format_svg_rectangle(
            BARS_LEFT, y + 4, length * scale, 16, MET_COLOR if measurement.verdict == "met" else MISSED_COLOR
        )
        yield format_svg_rectangle(
            BARS_LEFT + panel.get_bar_length(measurement.target) * scale - 1, y + 1, 2, 22, TEXT_COLOR
        )
        yield format_svg_text(BARS_LEFT + BARS_WIDTH + 15, y + 16, f"{length:.3g}x", 'font-weight="bold"')
        yield format_svg_text(
            BARS_LEFT + BARS_WIDTH + 75, y + 16, measurement.value_text, f'fill="{MUTED_COLOR}"'
        )
    yield format_svg_rectangle(
        BARS_LEFT + scale, top + ROW_HEIGHT, 1, len(measurements) * ROW_HEIGHT, MUTED_COLOR
    )


def draw_legend(top: int) -> Iterator[str]:
    entries = [
        ("target met", 16, MET_COLOR),
        ("target missed", 16, MISSED_COLOR),
        ("target", 2, TEXT_COLOR),
        ("direct", 1, MUTED_COLOR),
    ]
    x = BARS_LEFT
    for name, width, color in entries:
        yield format_svg_rectangle(x, top + 4, width, 16, color)
        yield format_svg_text(x + width + 6, top + 16, name)
        x += width + 7 * len(name) + 30


def draw_chart(measurements: list[Measurement]) -> str:
    shapes: list[str] = []
    top = MARGIN
    for panel in PANELS:
        selected = [
            measurement for measurement in measurements if measurement.target and panel.includes(measurement)
        ]
        shapes += draw_panel(panel, selected, top)
        top += (len(selected) + 1) * ROW_HEIGHT + MARGIN
    shapes += draw_legend(top)
    height = top + ROW_HEIGHT + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
            f'height="{height}" font-family="sans-serif" font-size="12" fill="{TEXT_COLOR}">',
            "<title>mcpool against a direct connection</title>",
            format_svg_rectangle(0, 0, WIDTH, height, "white"),
            *shapes,
            "</svg>\n",
        ]
    )


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    page = Path(sys.argv[2]) / "performance.md"
    try:
        run, measurements = read_results(Path(sys.argv[1]))
        page.write_text(rewrite_page(page.read_text(encoding="utf-8"), run, measurements), encoding="utf-8")
        page.with_suffix(".svg").write_text(draw_chart(measurements), encoding="utf-8")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
