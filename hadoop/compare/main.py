"""The command line, and the order in which things are measured."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import jobs, render, sides
from .discard import discard_s
from .plan import MIB, ROWS, WORKLOADS, CompareError, Measurement, Row, Workload


def _parse(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    workloads = [workload.name for workload in WORKLOADS]
    rows = [row.name for row in ROWS]
    add("--workloads", nargs="+", choices=workloads, default=workloads, help="default: all")
    add("--rows", nargs="+", choices=rows, help="default: the first, unless --jobs is given")
    add("--jobs", nargs="+", choices=("local", "yarn"), default=[], help="runners of whole jobs")
    add("--job-runs", type=int, default=3, help="runs of each job; default: %(default)s")
    add("--scale", type=float, default=1.0, help="factor for sizes and memory; try 0.02")
    add("--data", type=Path, metavar="DIR", help="keep each workload in DIR/NAME, and reuse it")
    add("--scratch", type=Path, metavar="DIR", default="/var/tmp", help="default: %(default)s")
    add("--runs", type=int, default=5, help="timed runs of the command; default: %(default)s")
    add("--passes", type=int, default=3, help="passes in each JVM; default: %(default)s")
    add("--hosts", type=int, default=5, help="server addresses; default: %(default)s")
    add("--ringmerge", type=Path, metavar="FILE", help="time this command instead of building one")
    add("--other", type=Path, metavar="FILE", help="the build that the row `other` times")
    add("--json", type=Path, metavar="FILE", help="save the results, after each one")
    add("--svg", type=Path, metavar="FILE", help="draw a bar chart")
    add("--load", type=Path, metavar="FILE", help="measure nothing: print and draw a saved --json")
    args = parser.parse_args()
    args.rows = args.rows or ([] if args.jobs else rows[:1])
    runs = min(args.runs, args.job_runs)
    if args.scale <= 0 or runs < 1 or args.passes < 2 or not 1 <= args.hosts <= 254:
        parser.error(
            "--scale must be above 0, --runs and --job-runs at least 1, --passes at least 2, "
            "and --hosts from 1 to 254"
        )
    if args.svg and not (args.rows or args.load):
        parser.error("--svg draws the rows, so give --rows with --jobs")
    if ("other" in args.rows) != bool(args.other):
        parser.error("--rows other and --other must be given together")
    return args


def _say(message: str) -> None:
    print(f"compare: {message}", file=sys.stderr)


def _machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "java": subprocess.check_output(["java", "--version"], text=True).splitlines()[0],
    }


def _check(workload: Workload, hadoop: Measurement, ringmerge: Measurement) -> None:
    if hadoop.given != ringmerge.given:
        raise CompareError(f"Hadoop gave {hadoop.given}, but ringmerge gave {ringmerge.given}")
    size_mib = int(hadoop.given["bytes"]) / MIB
    if abs(size_mib / workload.size_mib - 1) > 0.05:
        raise CompareError(
            f"{workload.name} in --data holds {size_mib:.0f} MiB, not {workload.size_mib}: "
            "give each --scale its own --data"
        )


def _measure(bench: sides.Bench, rows: list[Row], args: argparse.Namespace) -> Iterator[Any]:
    name = bench.workload.name
    # These runs also warm the server's JIT and the page cache, for both sides.
    discards = [discard_s(bench.job, bench.hosts) for _ in range(6)][3:]
    stock: dict[bool, Measurement] = {}
    timed: dict[Row, Measurement] = {}
    for to_file in (False, True):
        chosen = [row for row in rows if not row.plugin and row.to_file == to_file]
        argvs = [
            [args.other.absolute() if row.name == "other" else args.ringmerge, "reduce", *row.flags]
            for row in chosen
        ]
        timed.update(zip(chosen, bench.commands(argvs, args.runs, to_file=to_file), strict=True))
    for row in rows:
        ours = timed.get(row) or bench.plugin(args.passes, own_comparator=row.own_comparator)
        if row.to_file not in stock:
            stock[row.to_file] = bench.stock(args.passes, to_file=row.to_file)
        theirs = stock[row.to_file]
        _check(bench.workload, theirs, ours)
        _say(f"{name}, {row.name}: Hadoop {theirs.wall_s:.2f} s, ringmerge {ours.wall_s:.2f} s")
        yield {
            "row": row.name,
            "workload": asdict(bench.workload),
            "hadoop": asdict(theirs),
            "ringmerge": asdict(ours),
            "discard_s": statistics.median(discards),
        }


def _compare(args: argparse.Namespace, work: Path) -> Any:
    rows = [row for row in ROWS if row.name in args.rows]
    plan = {
        workload.scaled(args.scale): chosen
        for workload in WORKLOADS
        if workload.name in args.workloads
        and (chosen := [row for row in rows if workload.name in row.workloads])
    }
    if rows and not plan:
        raise CompareError("none of those rows runs on those workloads")
    sides.build_rig(plugin=bool(args.jobs) or any(row.plugin for row in rows))
    if args.ringmerge:
        args.ringmerge = args.ringmerge.absolute()
    elif not all(row.plugin for row in rows):
        args.ringmerge = sides.build_command()

    saved: dict[str, Any] = {"machine": _machine(), "scale": args.scale, "results": [], "jobs": []}

    def save(kind: str, result: Any) -> None:
        saved[kind].append(result)
        if args.json:
            args.json.write_text(json.dumps(saved, indent=1) + "\n")

    for workload, chosen in plan.items():
        with tempfile.TemporaryDirectory(dir=work) as temporary:
            job = Path(args.data or temporary) / workload.name
            if not job.exists():
                _say(f"generating {job}")
                sides.generate(workload, job)
            with sides.serve(job, args.hosts) as hosts:
                for result in _measure(sides.Bench(workload, job, hosts, work), chosen, args):
                    save("results", result)
    for runner in args.jobs:
        for result in jobs.measure(runner, args.scale, args.job_runs, args.data or work, work):
            _say(str(result))
            save("jobs", result)
    return saved


def main(description: str) -> int:
    """Run the command and return its exit status."""
    args = _parse(description)
    try:
        if args.load:
            saved = json.loads(args.load.read_text())
        else:
            with tempfile.TemporaryDirectory(prefix="ringmerge-", dir=args.scratch) as work:
                saved = _compare(args, Path(work))
        print(render.markdown(saved))
        if args.svg:
            args.svg.write_text(render.svg(saved))
    except subprocess.CalledProcessError as error:
        _say(f"{error.cmd[0]} ended with status {error.returncode}")
        return 1
    except (CompareError, OSError, json.JSONDecodeError) as error:
        _say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
