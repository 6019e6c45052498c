package ringmerge.hadoop;

import java.lang.management.ManagementFactory;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.util.StringUtils.TraditionalBinaryPrefix;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/**
 * How much memory the engine may take. By default the container stays under both of the
 * NodeManager's limits, resident and virtual, even if the heap fills.
 */
final class MemoryBudget {
  static final long MIB = 1 << 20;
  static final long SMALLEST = 16 * MIB;

  private static final long LARGEST = 1L << 46;
  private static final long WITHOUT_CONTAINER = 256 * MIB;
  /** A map gains little from more, unless the job has asked for a larger sort buffer. */
  private static final long ENOUGH_FOR_MAP = 256 * MIB;
  private static final long NO_LIMIT = Long.MAX_VALUE;
  /** The JVM's classes, compiled code, stacks and libraries, without the GC's tables. */
  private static final long JVM_RESIDENT = 96 * MIB;
  /** Resident memory that the engine may use beyond its budget. */
  private static final long ENGINE_RESIDENT = 32 * MIB;
  private static final long ENGINE_RESIDENT_FOR_EACH_MAP = 512;
  /** The engine gives up its memory when the task comes this close to a container limit. */
  private static final long HEADROOM = 16 * MIB;
  /**
   * Virtual memory that threads started later will map. Hadoop's scripts set MALLOC_ARENA_MAX;
   * without it, each thread may reserve a glibc arena of 64 MiB.
   */
  private static final long VIRTUAL_GROWTH =
      System.getenv().getOrDefault("MALLOC_ARENA_MAX", "").isEmpty() ? 1536 * MIB : 192 * MIB;

  final long bytes;
  private final TaskKind kind;
  private final long residentLimit;
  private final long virtualLimit;

  private MemoryBudget(TaskKind kind, long bytes, long residentLimit, long virtualLimit) {
    this.kind = kind;
    this.bytes = bytes;
    this.residentLimit = residentLimit;
    this.virtualLimit = virtualLimit;
  }

  static MemoryBudget of(JobConf conf, TaskKind kind, boolean isLocal) throws DelegateException {
    if (conf.get(kind.memory) != null) {
      return new MemoryBudget(kind, Setting.number(conf, kind.memory, 0, SMALLEST, LARGEST,
          "a size of at least 16m, such as 512m"), NO_LIMIT, NO_LIMIT);
    }
    if (isLocal && !Container.isUber(conf)) {
      return new MemoryBudget(kind, WITHOUT_CONTAINER, NO_LIMIT, NO_LIMIT);
    }
    return inContainer(conf, kind, MIB * Container.memoryMb(conf, kind, new YarnConfiguration()),
        heapBytes(), new ProcessTree().measure().virtualBytes);
  }

  static MemoryBudget inContainer(JobConf conf, TaskKind kind, long containerBytes, long heapBytes,
      long virtualBytes) throws DelegateException {
    long engineOverhead = ENGINE_RESIDENT
        + (kind == TaskKind.MAP ? 0 : ENGINE_RESIDENT_FOR_EACH_MAP * conf.getNumMapTasks());
    long budget = kind.runsProcess(conf)
        ? Math.max(shareOfHeap(conf, kind, heapBytes) - engineOverhead, SMALLEST)
        : atLeastSmallest(
            containerBytes - heapBytes - JVM_RESIDENT - heapBytes / 32 - engineOverhead,
            "a heap of " + heapBytes / MIB + " MiB leaves too little of a container of "
                + containerBytes / MIB + " MiB; lower -Xmx, and set " + kind.containerMb()
                + " so that the container does not shrink with it");
    if (kind == TaskKind.MAP) {
      budget = Math.min(budget, Math.max(ENOUGH_FOR_MAP, sortBufferBytes(conf)));
    }

    long virtualLimit = (long) (containerBytes * (double) conf.getFloat(
        YarnConfiguration.NM_VMEM_PMEM_RATIO, YarnConfiguration.DEFAULT_NM_VMEM_PMEM_RATIO));
    // The job has only its own copy of the NodeManager's settings. If the JVM is already over the
    // virtual limit, the NodeManager is evidently not enforcing that limit.
    if (!conf.getBoolean(YarnConfiguration.NM_VMEM_CHECK_ENABLED, true)
        || virtualBytes > virtualLimit) {
      return new MemoryBudget(kind, budget, containerBytes, NO_LIMIT);
    }
    budget = atLeastSmallest(Math.min(budget, virtualLimit - virtualBytes - VIRTUAL_GROWTH),
        "the JVM has mapped " + virtualBytes / MIB + " MiB of the " + virtualLimit / MIB
            + " MiB that " + YarnConfiguration.NM_VMEM_PMEM_RATIO + " allows; raise that,"
            + " or lower -Xmx or MALLOC_ARENA_MAX");
    return new MemoryBudget(kind, budget, containerBytes, virtualLimit);
  }

  /** The size of the stock collector's buffer, within the range that the stock collector takes. */
  static long sortBufferBytes(JobConf conf) throws DelegateException {
    return MIB * Setting.number(conf, MRJobConfig.IO_SORT_MB, 100, 1, 2047, "1 to 2047");
  }

  /**
   * The engine's memory under Streaming and Pipes, where the job's child process owns the memory
   * outside the heap. The engine takes as much as Hadoop's buffers would have filled in the heap,
   * since the JVM now leaves that untouched. The heap then holds little but garbage, in a young
   * generation of at most 60% of its size.
   */
  private static long shareOfHeap(JobConf conf, TaskKind kind, long heapBytes)
      throws DelegateException {
    float shuffleShare = conf.getFloat(MRJobConfig.SHUFFLE_INPUT_BUFFER_PERCENT, 0.7f);
    return Math.min(heapBytes / 3,
        kind == TaskKind.MAP ? sortBufferBytes(conf) : (long) (heapBytes * (double) shuffleShare));
  }

  /** Whether the budget was inferred from the container's spare memory. */
  boolean isInferred() {
    return residentLimit != NO_LIMIT;
  }

  /** Throws if the task's memory use is too close to a limit of its container. */
  void checkSpare(long residentBytes, long virtualBytes) throws DelegateException {
    checkSpare("resident", residentBytes, residentLimit);
    checkSpare("virtual", virtualBytes, virtualLimit);
  }

  private void checkSpare(String measure, long used, long limit) throws DelegateException {
    // A map needs more headroom: it must spill the engine's records, where a reduce drops them.
    long headroom = kind == TaskKind.MAP ? Math.max(HEADROOM, bytes / 2) : HEADROOM;
    if (used > limit - headroom) {
      throw new DelegateException("the task has " + used / MIB + " MiB of " + measure + " memory"
          + " and its container allows " + limit / MIB + "; set " + kind.memory + " to leave room"
          + " for what the job uses outside the heap");
    }
  }

  private static long atLeastSmallest(long bytes, String otherwise) throws DelegateException {
    if (bytes < SMALLEST) {
      throw new DelegateException("the engine needs 16 MiB, but " + otherwise);
    }
    return bytes;
  }

  /**
   * The maximum heap size. Under some garbage collectors maxMemory omits a survivor space, so this
   * also reads -Xmx, of which the last one applies.
   */
  private static long heapBytes() {
    long flag = ManagementFactory.getRuntimeMXBean().getInputArguments().stream()
        .filter(argument -> argument.matches("-Xmx\\d+[kKmMgGtT]?"))
        .mapToLong(argument -> TraditionalBinaryPrefix.string2long(argument.substring(4)))
        .reduce(0, (earlier, later) -> later);
    return Math.max(Runtime.getRuntime().maxMemory(), flag);
  }
}
