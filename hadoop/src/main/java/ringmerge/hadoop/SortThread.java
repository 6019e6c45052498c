package ringmerge.hadoop;

import java.io.IOException;
import java.io.InterruptedIOException;
import java.security.PrivilegedAction;
import java.util.ArrayDeque;
import java.util.Queue;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.RejectedExecutionException;
import org.apache.hadoop.security.UserGroupInformation;

/**
 * Runs a {@link MapSort} on a background thread. The job's comparator and combiner run on that one
 * thread, as they do on the stock collector's spill thread.
 *
 * <p>Invariant: once a step has failed, every later one fails too, even if the mapper goes on.
 */
final class SortThread implements TaskWatch.Watched {
  private final SortSettings settings;
  private final MapSort<?, ?> sort;
  private final ExecutorService thread;
  /** The batches that have been given to the thread, oldest first. */
  private final Queue<Future<Batch>> batches = new ArrayDeque<>();
  private final long waitingBytesMax;
  private Throwable failure;

  /**
   * The sort thread gets {@code task}'s class loader and runs as {@code user}. It cannot inherit
   * them, since any thread that emits a record may call this constructor.
   */
  SortThread(SortSettings settings, Thread task, UserGroupInformation user)
      throws IOException, ClassNotFoundException {
    this.settings = settings;
    // While a combiner runs, batches queue up in heap that the stock collector would have used.
    waitingBytesMax = Math.max(settings.hasCombiner ? settings.spillBytes / 4 : 0, 4 << 20);
    // From Java 23 on, a thread does not inherit the user, whose credentials hold the spill key.
    thread = Executors.newSingleThreadExecutor(work -> {
      Thread sorter = new Thread(() -> user.doAs((PrivilegedAction<Void>) () -> {
        work.run();
        return null;
      }), "ringmerge sort");
      sorter.setContextClassLoader(task.getContextClassLoader());
      sorter.setDaemon(true);
      return sorter;
    });
    sort = new MapSort<>(settings, true);
    TaskWatch.start(this, settings.budget, TaskKind.MAP, task);
  }

  /** Queues a full batch and returns an empty one. Blocks if too many batches are queued. */
  Batch add(Batch full) throws IOException {
    final boolean isLarge = full.endsWithLargeRecord;
    final long capacity = full.bytes.length;
    batches.add(submit(() -> {
      sort.add(full);
      full.clear();
      return full;
    }));
    if (isLarge) {
      // Wait until the large record is spilled: the next record may need as much heap.
      while (!batches.isEmpty()) {
        await(batches.remove());
      }
      return new Batch();
    }
    boolean isBehind = batches.size() * capacity > waitingBytesMax;
    return isBehind || batches.element().isDone() ? await(batches.remove()) : new Batch();
  }

  /** Returns once the map's output has been written. */
  void finish() throws IOException {
    batches.clear();
    await(submit(() -> {
      sort.finish();
      return null;
    }));
  }

  @Override
  public void giveWay(String why) throws IOException {
    if (!isStopped()) {
      submit(() -> {
        sort.shrink(why);
        return null;
      });
    }
  }

  @Override
  public boolean isStopped() {
    return thread.isShutdown();
  }

  @Override
  public void stop(String why) throws IOException {
    thread.shutdownNow().forEach(step -> ((Future<?>) step).cancel(false));
    sort.close();
  }

  private <T> Future<T> submit(Callable<T> step) throws IOException {
    try {
      return thread.submit(() -> {
        try {
          if (failure == null) {
            return step.call();
          }
        } catch (Throwable e) {
          failure = e;
        }
        String hint = failure instanceof Engine.UnsortedException && settings.comparator != null
            ? "; " + settings.comparator.contradiction() : "";
        throw new IOException("sorting or combining this map's output failed: " + failure + hint
            + settings.nextAttempt, failure);
      });
    } catch (RejectedExecutionException e) {
      throw new IOException("the collector has been closed", e);
    }
  }

  private static <T> T await(Future<T> step) throws IOException {
    try {
      return step.get();
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw new InterruptedIOException("interrupted while waiting for the map's sort");
    } catch (ExecutionException e) {
      throw new IOException(e.getCause().getMessage(), e.getCause().getCause());
    } catch (CancellationException e) {
      throw new IOException("the collector has been closed", e);
    }
  }
}
