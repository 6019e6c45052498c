package ringmerge.hadoop;

import java.io.IOException;
import java.util.Arrays;
import java.util.function.BooleanSupplier;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Stops the engine of a task that ended without closing it, and tells one whose task needs its
 * memory.
 *
 * <p>Hadoop skips the plugin's close when a reducer throws. Under LocalJobRunner and in uber jobs
 * the JVM and even the task's thread live on, and a collection may never come, as the memory is not
 * the heap's. So a task counts as over once its thread has died, has left its task's class, or has
 * begun another task.
 *
 * <p>A job may use memory outside the heap, which the default budget took to be spare. The engine
 * then gives way before the NodeManager kills the task.
 */
final class TaskWatch {
  /** An engine, or its owner. These methods are called from another thread than the task's. */
  interface Watched {
    boolean isStopped();

    void stop(String why) throws IOException;

    /** Frees as much memory as it can. This is called once at most. */
    void giveWay(String why) throws IOException;
  }

  private static final Logger LOG = LoggerFactory.getLogger(TaskWatch.class);
  private static final ThreadLocal<Watched> LATEST = new ThreadLocal<>();
  private static final long PERIOD_MS = 500;
  /** Memory can grow by the budget's headroom in less than a period. */
  private static final long MEMORY_PERIOD_MS = 20;
  private static final String TASK_OVER = "the task seemed to have ended";
  /** The JVM cuts the oldest frames from a stack trace of this depth. */
  private static final int FRAMES_MAX = 1024;

  private TaskWatch() {}

  /** Watches the task's thread until the engine has stopped. */
  static void start(Watched engine, MemoryBudget budget, TaskKind kind, Thread task)
      throws IOException {
    if (task == Thread.currentThread()) {
      Watched previous = LATEST.get();
      LATEST.set(engine);
      if (previous != null) {
        previous.stop(TASK_OVER);
      }
    }
    boolean calledByTask = mayBeInTask(task, kind);
    Thread watch = new Thread(() -> {
      try {
        await(engine, budget, () -> task.isAlive() && (!calledByTask || mayBeInTask(task, kind)));
        engine.stop(TASK_OVER);
      } catch (IOException | InterruptedException e) {
        LOG.warn("The engine of {} may outlive its task", task.getName(), e);
      }
    }, "ringmerge watch");
    watch.setDaemon(true);
    watch.start();
  }

  /** Returns once the engine has stopped or the task is over. */
  private static void await(Watched engine, MemoryBudget budget, BooleanSupplier isTaskRunning)
      throws IOException, InterruptedException {
    ProcessTree processes = new ProcessTree();
    boolean watchesMemory = budget.isInferred();
    do {
      try {
        if (watchesMemory) {
          watchMemory(budget, processes);
        } else {
          Thread.sleep(PERIOD_MS);
        }
      } catch (DelegateException e) {
        watchesMemory = false;
        engine.giveWay(e.getMessage());
      }
    } while (!engine.isStopped() && isTaskRunning.getAsBoolean());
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

  private static boolean mayBeInTask(Thread thread, TaskKind kind) {
    StackTraceElement[] stack = thread.getStackTrace();
    return stack.length >= FRAMES_MAX || Arrays.stream(stack)
        .anyMatch(frame -> frame.getClassName().equals(kind.taskClass.getName()));
  }
}
