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
  /** Classes, compiled code, stacks and libraries. The collector's tables come on top. */
  private static final long JVM_RESIDENT = 96 * MIB;
  /** What the engine may hold beyond its budget. */
  private static final long ENGINE_RESIDENT = 32 * MIB;
  private static final long ENGINE_RESIDENT_FOR_EACH_MAP = 512;
  /** A task that is this close to a limit needs the engine's memory for itself. */
  private static final long HEADROOM = 16 * MIB;
  /**
   * What threads that have yet to start will map. Hadoop's scripts cap glibc's arenas; where that
   * has been undone, each thread may reserve one of 64 MiB.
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
    // The job sees only its own copy of the NodeManager's settings. A JVM that is past the limit
    // already shows that the copy is not what the NodeManager enforces.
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

  /** The size of the stock collector's buffer. */
  static long sortBufferBytes(JobConf conf) {
    return MIB * conf.getInt(MRJobConfig.IO_SORT_MB, 100);
  }

  /**
   * What is outside the heap belongs to the job's process. So the engine takes memory that Hadoop
   * would have filled inside the heap, and that the JVM now leaves untouched. Only garbage is left
   * there, in a young generation of at most 60% of the heap.
   */
  private static long shareOfHeap(JobConf conf, TaskKind kind, long heapBytes) {
    float shuffleShare = conf.getFloat(MRJobConfig.SHUFFLE_INPUT_BUFFER_PERCENT, 0.7f);
    return Math.min(heapBytes / 3,
        kind == TaskKind.MAP ? sortBufferBytes(conf) : (long) (heapBytes * (double) shuffleShare));
  }

  /** Whether the budget is what a container seemed to have to spare. */
  boolean isInferred() {
    return residentLimit != NO_LIMIT;
  }

  /** Fails if the task turns out to need the memory that was taken to be spare. */
  void checkSpare(long residentBytes, long virtualBytes) throws DelegateException {
    checkSpare("resident", residentBytes, residentLimit);
    checkSpare("virtual", virtualBytes, virtualLimit);
  }

  private void checkSpare(String measure, long used, long limit) throws DelegateException {
    // A reduce drops what its engine holds, but a map has to write that out first.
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

  /** Some collectors leave a survivor space out of maxMemory. The last -Xmx is the one in force. */
  private static long heapBytes() {
    long flag = ManagementFactory.getRuntimeMXBean().getInputArguments().stream()
        .filter(argument -> argument.matches("-Xmx\\d+[kKmMgGtT]?"))
        .mapToLong(argument -> TraditionalBinaryPrefix.string2long(argument.substring(4)))
        .reduce(0, (earlier, later) -> later);
    return Math.max(Runtime.getRuntime().maxMemory(), flag);
  }
}
