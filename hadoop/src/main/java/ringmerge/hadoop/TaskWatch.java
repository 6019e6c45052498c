package ringmerge.hadoop;

import java.io.IOException;
import java.util.Arrays;
import org.apache.hadoop.mapred.ReduceTask;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Stops the engine of a task that ended without closing it, or that needs its memory.
 *
 * <p>Hadoop skips the plugin's close when a reducer throws. Under LocalJobRunner and in uber jobs
 * the JVM and even the task's thread live on, and a collection may never come, as the memory is not
 * the heap's. So a task counts as over once its thread has died, has left ReduceTask, or has begun
 * another shuffle.
 *
 * <p>A reducer may use memory outside the heap, which the default budget took to be spare. The
 * engine then gives way before the NodeManager kills the task, and {@link Failover} goes on.
 */
final class TaskWatch {
  private static final Logger LOG = LoggerFactory.getLogger(TaskWatch.class);
  private static final ThreadLocal<Engine> LATEST = new ThreadLocal<>();
  private static final long PERIOD_MS = 500;
  /** Memory can grow by the budget's headroom in less than a period. */
  private static final long MEMORY_PERIOD_MS = 20;
  private static final String TASK_OVER = "the task seemed to have ended";
  /** The JVM cuts the oldest frames from a stack trace of this depth. */
  private static final int FRAMES_MAX = 1024;

  private TaskWatch() {}

  /** Watches the calling thread until the engine has stopped. */
  static void start(Engine engine, MemoryBudget budget) throws IOException {
    Engine previous = LATEST.get();
    LATEST.set(engine);
    if (previous != null) {
      previous.stop(TASK_OVER);
    }
    Thread task = Thread.currentThread();
    boolean calledByReduceTask = mayBeInReduceTask(task);
    Thread watch = new Thread(() -> {
      try {
        engine.stop(await(engine, budget, task, calledByReduceTask));
      } catch (IOException | InterruptedException e) {
        LOG.warn("The engine of {} may outlive its task", task.getName(), e);
      }
    }, "ringmerge watch");
    watch.setDaemon(true);
    watch.start();
  }

  /** Returns why the engine has to stop. */
  private static String await(Engine engine, MemoryBudget budget, Thread task,
      boolean calledByReduceTask) throws InterruptedException {
    ProcessTree processes = new ProcessTree();
    try {
      do {
        if (budget.isInferred()) {
          watchMemory(budget, processes);
        } else {
          task.join(PERIOD_MS);
        }
      } while (!engine.isStopped() && task.isAlive()
          && (!calledByReduceTask || mayBeInReduceTask(task)));
      return TASK_OVER;
    } catch (DelegateException e) {
      return e.getMessage();
    }
  }

  /** Takes one period. */
  private static void watchMemory(MemoryBudget budget, ProcessTree processes)
      throws DelegateException, InterruptedException {
    processes.findDescendants();
    for (long waitedMs = 0; waitedMs < PERIOD_MS; waitedMs += MEMORY_PERIOD_MS) {
      Thread.sleep(MEMORY_PERIOD_MS);
      processes.measure();
      budget.checkSpare(processes.residentBytes, processes.virtualBytes);
    }
  }

  private static boolean mayBeInReduceTask(Thread thread) {
    StackTraceElement[] stack = thread.getStackTrace();
    return stack.length >= FRAMES_MAX || Arrays.stream(stack)
        .anyMatch(frame -> frame.getClassName().equals(ReduceTask.class.getName()));
  }
}
