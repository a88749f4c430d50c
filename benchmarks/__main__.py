"""Measure perdure beside its peers, and print each ratio with its targets.

Every measurement has a fresh process. Imports and fixtures are not timed, the page cache is warm,
models are scripted and every commit is synced. Ours and the peers' runs take turns, and the median
counts. It needs Linux, a quiet machine, and a TMPDIR that is on a real disk.
"""

import argparse
import os
import platform
import signal
import sqlite3
import sys
from importlib.metadata import distributions
from pathlib import Path
from time import monotonic

from benchmarks import report
from benchmarks.rows import judge
from benchmarks.runner import Runner
from benchmarks.targets import GROUPS, HEADLINE

CHART = Path(__file__).parents[1] / "docs/images/benchmarks.svg"
PACKAGES = ("perdure", "dbos", "eventsourcing", "langgraph", "openai-agents", "pydantic-ai-slim")


def parse():
    rest = [name for name in GROUPS if name not in HEADLINE]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"The headline groups, run by default: {', '.join(HEADLINE)}. "
        f"The others: {', '.join(rest)}.",
    )
    option = parser.add_argument
    option("names", nargs="*", metavar="NAME", help="the groups to run")
    option("--all", action="store_true", help="run every group")
    option("--slow-disk", action="store_true", help="add the main jobs with 2 ms more a sync")
    option("--quick", action="store_true", help="tiny sizes, once: only shows that it all works")
    option("--markdown", action="store_true", help="print the table as Markdown")
    option("--chart", nargs="?", const=CHART, type=Path, metavar="FILE", help="draw the headline")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in GROUPS]:
        parser.error(f"There is no group {unknown[0]!r}. Choose from {', '.join(GROUPS)}.")
    if sys.platform != "linux" or not __debug__:
        parser.error("The benchmarks need Linux, and Python without -O.")
    names = GROUPS if options.all else options.names or HEADLINE
    options.names = list(dict.fromkeys([*names, *["slow-disk"] * options.slow_disk]))
    if options.chart == CHART and (options.quick or set(HEADLINE) - set(options.names)):
        parser.error("The manual's chart needs the whole headline at full size. Give --chart FILE.")
    return options


def main():
    options, outcomes = parse(), {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it still cleans up
    installed = (each for name in PACKAGES for each in distributions(name=name))
    versions = ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in installed))
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}, {versions}.\n"
    )
    with Runner(options.quick) as runner:
        runner.count_syncs()
        for name in options.names:
            print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
            group, began = GROUPS[name], monotonic()
            medians = runner.medians(group.cases, group.runs)
            outcomes[name] = [judge(row, medians) for row in group.rows]
            print(f"{monotonic() - began:.0f} s", file=sys.stderr)
    every = [each for group in outcomes.values() for each in group]
    print(report.table(every, options.markdown, judged=not options.quick), end="\n\n")
    print(report.LEGEND)
    print("Sizes were tiny, so nothing is judged." if options.quick else report.summary(every))
    if options.chart:
        headline = [each for name in HEADLINE for each in outcomes.get(name, [])]
        options.chart.parent.mkdir(parents=True, exist_ok=True)
        options.chart.write_text(report.chart(headline), encoding="utf-8")
    return any(each.has_failed for each in every)


if __name__ == "__main__":
    sys.exit(main())
