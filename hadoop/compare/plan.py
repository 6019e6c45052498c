"""What is measured: the workloads, the rows of the table, and the shape of a result."""

from dataclasses import dataclass, field, replace

MIB = 1 << 20


@dataclass(frozen=True)
class Workload:
    """One partition's map outputs, and the memory and reducer for Hadoop and ringmerge."""

    name: str
    records: str
    size_mib: int
    maps: int
    memory_mib: int
    codec: str = "none"
    reducer: str = "null"
    skew: bool = False

    def scaled(self, scale: float) -> "Workload":
        """Scale the workload. Keep 128 MiB of memory, or Hadoop's buffers can exhaust its heap."""
        return replace(
            self,
            size_mib=max(1, round(self.size_mib * scale)),
            maps=max(min(self.maps, 128), round(self.maps * min(scale, 1))),
            memory_mib=max(128, round(self.memory_mib * scale)),
        )


WORKLOADS = [
    Workload("fits", "terasort", 1024, 128, 2048),
    Workload("spills", "terasort", 4096, 128, 512),
    Workload("words", "wordcount", 512, 128, 256, codec="snappy", reducer="sum"),
    Workload("urls", "urls", 2048, 128, 512, codec="lz4"),
    Workload("many", "terasort", 500, 10000, 256, skew=True),
]


@dataclass(frozen=True)
class Row:
    """One way to run ringmerge against the stock shuffle."""

    name: str
    title: str
    workloads: tuple[str, ...] = tuple(workload.name for workload in WORKLOADS)
    flags: tuple[str, ...] = ()
    to_file: bool = False
    plugin: bool = False
    own_comparator: bool = False


ROWS = [
    Row("default", "The command, with its defaults"),
    Row("staged", "The command, with --one-pass never", flags=("--one-pass", "never")),
    Row("other", "Another build of the command, with its defaults"),
    Row("identity", "The command, writing every record to a text file", ("fits",), to_file=True),
    Row(
        "sync",
        "The command, with --one-pass never and without io_uring",
        ("spills",),
        flags=("--one-pass", "never", "--io", "sync"),
    ),
    Row("plugin", "The plugin, under a Java reducer", ("fits", "spills", "words"), plugin=True),
    Row(
        "comparator",
        "The plugin, on keys that only the job's own comparator can order",
        plugin=True,
        own_comparator=True,
    ),
]


@dataclass
class Measurement:
    """The cost of Hadoop or of ringmerge, and the counts and digests of its reducer's input."""

    wall_s: float
    cpu_s: float
    peak_rss_bytes: int
    scratch_bytes_written: int
    wall_s_of_each_run: list[float]
    given: dict[str, int | str]
    io: dict[str, object] = field(default_factory=dict)


class CompareError(Exception):
    """The comparison cannot be made, or its two sides disagree."""
