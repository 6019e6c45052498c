package ringmerge.hadoop;

import java.io.IOException;
import java.util.Arrays;
import java.util.function.BooleanSupplier;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * A watchdog thread. It stops the engine if its task ends without closing it, and makes the engine
 * free memory if the task nears a limit of its container.
 *
 * <p>Hadoop skips the plugin's close when a reducer throws. Under LocalJobRunner and in uber jobs
 * the JVM and even the task's thread live on, and garbage collection may never run, since the
 * engine's memory is outside the heap. So a task counts as ended once its thread has died, has no
 * MapTask or ReduceTask frame on its stack, or has begun another task.
 *
 * <p>A job may use memory outside the heap, which the default budget assumed to be spare. The
 * engine must then free its memory before the NodeManager kills the task.
 */
final class TaskWatch {
  /** An engine, or its owner. The watchdog calls these methods from its own thread. */
  interface Watched {
    boolean isStopped();

    void stop(String why) throws IOException;

    /** Frees as much memory as possible. Called at most once. */
    void giveWay(String why) throws IOException;
  }

  private static final Logger LOG = LoggerFactory.getLogger(TaskWatch.class);
  private static final ThreadLocal<Watched> LATEST = new ThreadLocal<>();
  private static final long PERIOD_MS = 500;
  /** Memory is checked more often, since it can outgrow the headroom within PERIOD_MS. */
  private static final long MEMORY_PERIOD_MS = 20;
  private static final String TASK_OVER = "its task appeared to have ended";
  /** A stack trace of this depth may be truncated, and so lack the task's frame. */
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

  /** Polls the task's memory use for PERIOD_MS, and throws if it nears a limit. */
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
