"""Builds and runs the two sides, Hadoop and ringmerge, and the shuffle server that they share."""

import hashlib
import json
import mmap
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .plan import MIB, CompareError, Measurement, Workload

Argv = Sequence[str | Path]

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / "hadoop/target"
COUNTS = ("records", "groups", "bytes")
DIGESTS = ("keys_sha256", "records_crc_sum")

# Tunes Hadoop for fewer merge passes and system calls, and a reducer that reads from memory.
TUNED = {
    "mapreduce.task.io.sort.factor": 100,
    "io.file.buffer.size": 131072,
    "mapreduce.reduce.input.buffer.percent": 1.0,
    "mapreduce.reduce.shuffle.merge.percent": 0.9,
}
# The stock shuffle keeps 70% of the heap alive, more than the default old generation holds.
COLLECTOR = ("-XX:+UseParallelGC", "-XX:NewRatio=8")
# The plugin's heap, which comes out of the workload's memory.
PLUGIN_HEAP_MIB = 48


def build_rig(*, plugin: bool) -> None:
    """Compile the rig, the Java harness that runs Hadoop, and fetch its jars."""
    if plugin:
        subprocess.run([ROOT / "scripts/build-plugin"], check=True, stdout=sys.stderr)
    goals = ["test-compile", "dependency:build-classpath", "-Dmdep.outputFile=target/classpath"]
    subprocess.run(["mvn", "-B", "-q", *goals], cwd=TARGET.parent, check=True, stdout=sys.stderr)


def build_command() -> Path:
    """Compile the ringmerge command and return its path."""
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/ringmerge"


def rig(
    verb: str,
    jvm: Sequence[str],
    settings: Mapping[str, object],
    collector: Sequence[str] = COLLECTOR,
) -> list[str]:
    """Make the command line that runs a subcommand of ringmerge.rig.Rig."""
    jars = (TARGET / "classpath").read_text().strip()
    classpath = f"{TARGET / 'test-classes'}:{TARGET / 'classes'}:{jars}"
    pairs = [f"{name}={value}" for name, value in settings.items()]
    return ["java", *collector, *jvm, "-cp", classpath, "ringmerge.rig.Rig", verb, *pairs]


def generate(workload: Workload, job: Path) -> None:
    """Write a workload with Hadoop's IFile writer. Rename it to `job` once it is complete."""
    partial = job.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    settings = {
        "rig.dir": partial,
        "rig.workload": workload.records,
        "rig.bytes": workload.size_mib * MIB,
        "rig.maps": workload.maps,
        "rig.codec": workload.codec,
        "rig.skew": workload.skew,
    }
    subprocess.run(rig("gen", ["-XX:MaxRAMPercentage=50"], settings), check=True)
    partial.rename(job)


@contextmanager
def serve(job: Path, host_count: int) -> Iterator[list[str]]:
    """Run the ShuffleHandler and yield its addresses. It exits when its stdin is closed."""
    jvm = ["-Xmx512m", "-Djava.net.preferIPv4Stack=true"]
    command = rig("serve", jvm, {"rig.dir": job, "rig.hosts": host_count})
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout
        hosts = server.stdout.readline().decode().strip()
        if not hosts:
            raise CompareError("the ShuffleHandler did not start")
        yield hosts.split(",")


@dataclass
class Bench:
    """A workload, the hosts that serve it, and a directory for scratch and output."""

    workload: Workload
    job: Path
    hosts: list[str]
    work: Path

    def stock(self, passes: int, *, to_file: bool) -> Measurement:
        """Measure Hadoop's Shuffle."""
        text = self.work / "part-r-00000"
        settings = {"rig.reducer": "identity", "rig.output": text} if to_file else {}
        reports = self._in_jvm(self.workload.memory_mib, passes, {**TUNED, **settings})
        result = _summarize(reports[0], reports[-1:])
        if to_file:
            result.given["text_sha256"] = _sha256(text)
            text.unlink()
        return result

    def plugin(self, passes: int, *, own_comparator: bool) -> Measurement:
        """Measure the shuffle plugin, in the same harness as Hadoop's Shuffle."""
        settings = {
            "mapreduce.job.reduce.shuffle.consumer.plugin.class": (
                "ringmerge.hadoop.RingmergeShuffle"
            ),
            "ringmerge.memory": f"{self.workload.memory_mib - PLUGIN_HEAP_MIB}m",
        }
        if own_comparator:
            settings["mapreduce.job.output.key.comparator.class"] = "ringmerge.rig.OwnComparator"
        reports = self._in_jvm(PLUGIN_HEAP_MIB, passes, settings)
        if not all(report["native_tasks"] for report in reports):
            raise CompareError("the plugin delegated to the stock shuffle")
        return _summarize(reports[0], reports[-1:])

    def commands(self, argvs: Sequence[Argv], runs: int, *, to_file: bool) -> list[Measurement]:
        """Time each `ringmerge reduce` command in turn. A warm-up run computes the digests."""
        output = self.work / "output"
        flags: Argv = [
            *(self.job, "--partition", "0", "--from", ",".join(self.hosts)),
            *("--memory", f"{self.workload.memory_mib}m", "--scratch", self.work),
            *("--reducer", "identity" if to_file else self.workload.reducer),
            *(("--output", output) if to_file else ()),
        ]

        def run(argv: Argv, *more: str, digests_text: bool = False) -> dict[str, Any]:
            report = self._process([*argv, *flags, *more])
            if digests_text:
                report["text_sha256"] = _sha256(output / "part-r-00000")
            shutil.rmtree(output, ignore_errors=True)
            return report

        checked = [run(argv, "--digest") for argv in argvs]
        rounds = [
            [run(argv, digests_text=to_file and left == 1) for argv in argvs]
            for left in range(runs, 0, -1)
        ]
        results = list(map(_summarize, checked, zip(*rounds, strict=True)))
        if to_file:
            for result, last in zip(results, rounds[-1], strict=True):
                result.given["text_sha256"] = last["text_sha256"]
        return results

    def _in_jvm(self, heap_mib: int, passes: int, extra: Mapping[str, object]) -> list[Any]:
        settings = {
            "rig.dir": self.job,
            "rig.from": ",".join(self.hosts),
            "rig.scratch": self.work,
            "rig.reducer": self.workload.reducer,
            "rig.passes": passes,
            **extra,
        }
        os.sync()
        command = rig("reduce", [f"-Xms{heap_mib}m", f"-Xmx{heap_mib}m"], settings)
        reports = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
        if any(report["failed_fetches"] for report in reports):
            raise CompareError("a fetch failed, so the time would include a back-off")
        return reports

    def _process(self, argv: Argv) -> dict[str, Any]:
        path = self.work / "report.json"
        os.sync()
        _warm_memory(self.workload.memory_mib * MIB)
        cpu_start, start = _children_cpu_s(), time.perf_counter()
        run = subprocess.run(
            [*argv, "--report", path],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            check=False,
        )
        cost = {"wall_s": time.perf_counter() - start, "cpu_s": _children_cpu_s() - cpu_start}
        if run.returncode:
            raise CompareError(f"ringmerge ended with {run.returncode}: {run.stderr.decode()}")
        report = json.loads(path.read_text())
        path.unlink()
        return {**report, **report["partitions"][0], **cost}


def _summarize(checked: Mapping[str, Any], timed: Sequence[Mapping[str, Any]]) -> Measurement:
    if any(run[name] != checked[name] for run in timed for name in COUNTS):
        raise CompareError(f"runs of one side disagree: {checked} and {timed}")
    return Measurement(
        wall_s=statistics.median(run["wall_s"] for run in timed),
        cpu_s=statistics.median(run["cpu_s"] for run in timed),
        peak_rss_bytes=max(run["peak_rss_bytes"] for run in timed),
        scratch_bytes_written=max(run["scratch_bytes_written"] for run in timed),
        wall_s_of_each_run=[run["wall_s"] for run in timed],
        given={name: checked[name] for name in COUNTS + DIGESTS},
        io=checked.get("io", {}),
    )


def _warm_memory(size_bytes: int) -> None:
    """Touch and free memory, so that the next process gets pages that are already backed by RAM.

    A virtual machine may hand free pages back to its host within seconds, and their first touch
    then costs ten times as much. Hadoop's timed pass runs in a heap that it has touched before.
    """
    with mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size_bytes // mmap.PAGESIZE)


def _children_cpu_s() -> float:
    """Return the CPU time of child processes that have exited, which excludes the server."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(MIB):
            digest.update(block)
    return digest.hexdigest()
