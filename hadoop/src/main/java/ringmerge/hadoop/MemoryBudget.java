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
  static final String MEMORY = "ringmerge.memory";
  static final long MIB = 1 << 20;

  private static final long SMALLEST = 16 * MIB;
  private static final long LARGEST = 1L << 46;
  private static final long WITHOUT_CONTAINER = 256 * MIB;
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
  private final long residentLimit;
  private final long virtualLimit;

  private MemoryBudget(long bytes, long residentLimit, long virtualLimit) {
    this.bytes = bytes;
    this.residentLimit = residentLimit;
    this.virtualLimit = virtualLimit;
  }

  static MemoryBudget of(JobConf conf, boolean mapsAreLocal) throws DelegateException {
    if (conf.get(MEMORY) != null) {
      return new MemoryBudget(Setting.number(conf, MEMORY, 0, SMALLEST, LARGEST,
          "a size of at least 16m, such as 512m"), NO_LIMIT, NO_LIMIT);
    }
    if (mapsAreLocal && !Container.isUber(conf)) {
      return new MemoryBudget(WITHOUT_CONTAINER, NO_LIMIT, NO_LIMIT);
    }
    return inContainer(conf, MIB * Container.memoryMb(conf, new YarnConfiguration()), heapBytes(),
        new ProcessTree().measure().virtualBytes);
  }

  static MemoryBudget inContainer(JobConf conf, long containerBytes, long heapBytes,
      long virtualBytes) throws DelegateException {
    long engineOverhead = ENGINE_RESIDENT + ENGINE_RESIDENT_FOR_EACH_MAP * conf.getNumMapTasks();
    long budget = reducesInProcess(conf)
        ? Math.max(shareOfHeap(conf, heapBytes) - engineOverhead, SMALLEST)
        : atLeastSmallest(
            containerBytes - heapBytes - JVM_RESIDENT - heapBytes / 32 - engineOverhead,
            "a heap of " + heapBytes / MIB + " MiB leaves too little of a container of "
                + containerBytes / MIB + " MiB; lower -Xmx, and set " + MRJobConfig.REDUCE_MEMORY_MB
                + " so that the container does not shrink with it");

    long virtualLimit = (long) (containerBytes * (double) conf.getFloat(
        YarnConfiguration.NM_VMEM_PMEM_RATIO, YarnConfiguration.DEFAULT_NM_VMEM_PMEM_RATIO));
    // The job sees only its own copy of the NodeManager's settings. A JVM that is past the limit
    // already shows that the copy is not what the NodeManager enforces.
    if (!conf.getBoolean(YarnConfiguration.NM_VMEM_CHECK_ENABLED, true)
        || virtualBytes > virtualLimit) {
      return new MemoryBudget(budget, containerBytes, NO_LIMIT);
    }
    budget = atLeastSmallest(Math.min(budget, virtualLimit - virtualBytes - VIRTUAL_GROWTH),
        "the JVM has mapped " + virtualBytes / MIB + " MiB of the " + virtualLimit / MIB
            + " MiB that " + YarnConfiguration.NM_VMEM_PMEM_RATIO + " allows; raise that,"
            + " or lower -Xmx or MALLOC_ARENA_MAX");
    return new MemoryBudget(budget, containerBytes, virtualLimit);
  }

  /** Whether the reducer is a process of its own, as under Streaming and Pipes. */
  static boolean reducesInProcess(JobConf conf) {
    return conf.get("stream.reduce.streamprocessor") != null
        || conf.get("mapreduce.pipes.executable") != null;
  }

  /**
   * What is outside the heap belongs to such a process. So the engine takes memory that the stock
   * shuffle would have filled inside the heap, and that the JVM now leaves untouched. Only garbage
   * is left there, in a young generation of at most 60% of the heap.
   */
  private static long shareOfHeap(JobConf conf, long heapBytes) {
    float stockShare = conf.getFloat(MRJobConfig.SHUFFLE_INPUT_BUFFER_PERCENT, 0.7f);
    return (long) (heapBytes * Math.min(stockShare, 1.0 / 3));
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

  private static void checkSpare(String kind, long used, long limit) throws DelegateException {
    if (used > limit - HEADROOM) {
      throw new DelegateException("the task has " + used / MIB + " MiB of " + kind + " memory and"
          + " its container allows " + limit / MIB + "; set " + MEMORY + " to leave room for what"
          + " the reducer uses outside the heap");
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
