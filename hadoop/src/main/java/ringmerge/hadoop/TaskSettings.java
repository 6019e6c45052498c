package ringmerge.hadoop;

import java.io.File;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapreduce.MRConfig;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The settings that maps and reduces share; the JNI library reads these fields by name. The
 * constructor throws if the engine cannot safely serve the task.
 */
abstract class TaskSettings {
  static final String THREADS = "ringmerge.threads";
  static final String NATIVE_ATTEMPTS = "ringmerge.native.attempts";

  private static final Logger LOG = LoggerFactory.getLogger(TaskSettings.class);
  private static final List<String> NAMES = Arrays.asList(KeyOrder.DECLARED,
      KeyOrder.DECLARED + ".CLASS", TaskKind.REDUCE.memory, TaskKind.MAP.memory, SortSettings.SMALL,
      THREADS, NATIVE_ATTEMPTS);
  /** A restarted application master numbers attempts from the next multiple of this. */
  private static final int ATTEMPTS_OF_ONE_MASTER = 1000;
  private static final int THREADS_MAX = 1024;
  /** Under the job's comparator, the engine's threads only fetch and decode. */
  private static final int JAVA_ORDER_THREADS_MAX = 4;

  final KeyOrder order;
  final MemoryBudget budget;
  final int threads;
  final String[] scratchDirs;
  /** A suffix for error messages, which says when the task's attempts will be delegated. */
  final String nextAttempt;
  long memoryBytes;
  /** Null unless the job's own comparator decides the order. */
  JobComparator comparator;

  TaskSettings(JobConf conf, TaskKind kind, TaskAttemptID attempt, boolean isLocal)
      throws DelegateException {
    for (String name : unknownNames(conf)) {
      LOG.warn("ringmerge ignores {}, since its settings are {}", name, NAMES);
    }
    nextAttempt = admitAttempt(conf, attempt.getId() % ATTEMPTS_OF_ONE_MASTER, kind);
    order = KeyOrder.of(conf, kind);
    budget = MemoryBudget.of(conf, kind, isLocal);
    memoryBytes = budget.bytes;
    // Use only the task's vcores: the worker's other cores belong to other containers.
    long cores = Math.min(Math.max(2, Container.cores(conf, kind)),
        order.basis == KeyOrder.Basis.JAVA ? JAVA_ORDER_THREADS_MAX : THREADS_MAX);
    threads =
        (int) Setting.number(conf, THREADS, cores, 1, THREADS_MAX, "a number from 1 to 1024");
    scratchDirs = scratchDirs(conf);
  }

  /** The job's {@code ringmerge.} settings that the plugin does not read, such as misspellings. */
  static List<String> unknownNames(JobConf conf) {
    List<String> unknown = new ArrayList<>();
    for (Map.Entry<String, String> setting : conf) {
      String name = setting.getKey();
      if (name.startsWith("ringmerge.") && !NAMES.contains(name)
          && !name.startsWith(KeyOrder.DECLARED + ".")) {
        unknown.add(name);
      }
    }
    return unknown;
  }

  /**
   * Throws if this attempt must be delegated, and otherwise returns the text of
   * {@link #nextAttempt}. A task cannot know why its earlier attempts ended. If the engine was the
   * cause, delegating the later attempts lets the job finish.
   */
  private static String admitAttempt(JobConf conf, int attempt, TaskKind kind)
      throws DelegateException {
    long allowed = Setting.number(conf, NATIVE_ATTEMPTS, 1, 0, Long.MAX_VALUE, "0 or more");
    if (allowed == 0) {
      throw new DelegateException("the job has opted out with " + NATIVE_ATTEMPTS + "=0");
    }
    if (attempt >= allowed) {
      throw new DelegateException("this is the task's attempt " + (attempt + 1) + ", and "
          + NATIVE_ATTEMPTS + " is " + allowed);
    }
    return attempt + 1 == allowed
        ? ". The task's next attempt, if it has one, is delegated to the " + kind.stock + "."
        : ". The task is delegated to the " + kind.stock + " after " + allowed + " attempts ("
            + NATIVE_ATTEMPTS + ").";
  }

  /** The task's writable local directories. As in Hadoop, a bad disk is skipped. */
  private static String[] scratchDirs(JobConf conf) throws DelegateException {
    String[] usable = Arrays.stream(conf.getTrimmedStrings(MRConfig.LOCAL_DIR))
        .map(dir -> new File(new Path(dir).toUri().getPath()))
        .filter(dir -> (dir.mkdirs() || dir.isDirectory()) && dir.canWrite())
        .map(File::getAbsolutePath)
        .toArray(String[]::new);
    if (usable.length == 0) {
      throw new DelegateException("no directory of " + MRConfig.LOCAL_DIR + " is writable");
    }
    return usable;
  }
}
