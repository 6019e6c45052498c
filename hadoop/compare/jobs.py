"""Times whole jobs with the plugin's collector and shuffle, and with stock Hadoop."""

import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import sides
from .plan import MIB, CompareError

SPLIT_MIB = 128
JOBS_MIB = {"sort": 512, "wordcount": 256}
# The heap and the engine's budget in a container of the default size.
HEAP = "-Xmx820m"
ENGINE_MEMORY = "50m"

STOCK = {
    "mapreduce.job.map.output.collector.class": "org.apache.hadoop.mapred.MapTask$MapOutputBuffer",
    "mapreduce.job.reduce.shuffle.consumer.plugin.class": (
        "org.apache.hadoop.mapreduce.task.reduce.Shuffle"
    ),
}
SIDES: dict[str, Mapping[str, object]] = {
    "default": STOCK,
    # The sort buffer is large enough that each map of the sort job spills only once.
    "tuned": {
        **STOCK,
        **sides.TUNED,
        "mapreduce.task.io.sort.mb": 256,
        "mapreduce.map.sort.spill.percent": 0.95,
    },
    "ringmerge": {
        "mapreduce.job.map.output.collector.class": "ringmerge.hadoop.RingmergeCollector",
        "mapreduce.job.reduce.shuffle.consumer.plugin.class": "ringmerge.hadoop.RingmergeShuffle",
    },
}


def _generate(name: str, size_bytes: int, into: Path, work: Path) -> None:
    partial = into.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    settings = {"rig.job": name, "rig.dir": partial, "rig.bytes": size_bytes, "rig.scratch": work}
    subprocess.run(sides.rig("gen-job", [], settings), check=True)
    partial.rename(into)


def _run(settings: Mapping[str, object], *, on_yarn: bool) -> Any:
    if on_yarn:
        jvm = ["--add-opens=java.base/java.lang=ALL-UNNAMED"]
        rig = sides.rig("job", jvm, {**settings, "rig.yarn": "true"}, collector=())
        command = [str(sides.ROOT / "scripts/private-network"), *rig]
    else:
        memory = {"ringmerge.memory": ENGINE_MEMORY, "ringmerge.map.memory": ENGINE_MEMORY}
        command = sides.rig("job", [HEAP], {**settings, **memory}, collector=())
    os.sync()
    return json.loads(subprocess.check_output(command, cwd=sides.TARGET.parent).splitlines()[-1])


def measure(runner: str, scale: float, runs: int, data: Path, work: Path) -> Iterator[Any]:
    """Run each job under each of SIDES in turn, always in new JVMs, and yield the medians."""
    for name, size_mib in JOBS_MIB.items():
        size_bytes = round(size_mib * MIB * scale)
        job = data.absolute() / f"job-{name}-{size_bytes}"
        if not job.exists():
            _generate(name, size_bytes, job, work)
        common = {
            "rig.job": name,
            "rig.dir": job,
            "rig.scratch": work,
            "rig.split": round(SPLIT_MIB * MIB * scale),
        }
        rounds = [
            {
                side: _run({**common, **settings}, on_yarn=runner == "yarn")
                for side, settings in SIDES.items()
            }
            for _ in range(runs)
        ]
        if len({run["sha256"] for turn in rounds for run in turn.values()}) > 1:
            raise CompareError(f"the outputs of the job {name} differ: {rounds}")
        ours = [turn["ringmerge"] for turn in rounds]
        if any(run["delegated"] or run["native_maps"] != run["maps"] for run in ours):
            raise CompareError(f"the plugin delegated a task of the job {name}: {ours}")
        medians = {
            side: {
                figure: statistics.median(turn[side][figure] for turn in rounds)
                for figure in ("wall_s", "cpu_s")
            }
            for side in SIDES
        }
        yield {"runner": runner, "job": name, **medians}
