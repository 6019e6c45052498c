package ringmerge.hadoop;

import java.io.IOException;
import java.util.Map;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.mapred.MapOutputFile;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapred.TaskStatus;
import org.apache.hadoop.util.Time;

/**
 * Connects the engine to a task: completion events in; progress, counters and fetch failures out.
 * All of it happens on the task's own thread, between short waits for the first records.
 */
final class NativeShuffle {
  final BatchIterator records;

  private final Context<?, ?> context;
  private final EngineSettings settings;
  private final TaskCounters counters;
  private final Engine engine;
  private boolean isClosed;

  NativeShuffle(Context<?, ?> context, EngineSettings settings, TaskCounters counters)
      throws DelegateException {
    this.context = context;
    this.settings = settings;
    this.counters = counters;
    counters.startNative();
    OrderCheck order = settings.order.isDeclared
        ? new OrderCheck(context.getJobConf().getOutputKeyComparator()) : null;
    engine = Engine.start(settings);
    records = new BatchIterator(new BatchIterator.Source() {
      @Override
      public int read(byte[] into, int offset) throws IOException {
        int count = engine.read(into, offset);
        if (count > 0) {
          // Records may be read with no reducer left to report its progress.
          context.getReporter().progress();
        }
        return count;
      }

      @Override
      public float shareRead() throws IOException {
        return engine.shareRead();
      }
    }, order, this::close);
  }

  /** Returns once the final merge has begun. */
  RawKeyValueIterator run() throws IOException, InterruptedException, DelegateException {
    boolean running = false;
    try {
      TaskWatch.start(engine, settings.budget);
      boolean ready = copy();
      enterSortPhase();
      while (!ready) {
        ready = poll();
      }
      running = true;
      return records;
    } finally {
      if (!running) {
        close();
      }
    }
  }

  /** Returns when every map is in, and tells whether the first records have come as well. */
  private boolean copy() throws IOException, InterruptedException, DelegateException {
    Map<TaskAttemptID, MapOutputFile> files = context.getLocalMapFiles();
    if (files != null) {
      announce(files);
    }
    FetchFailures failures = new FetchFailures(context.getJobConf());
    MapEvents events = new MapEvents(context, engine, failures);
    try (FetchMonitor monitor = new FetchMonitor(context, engine, failures)) {
      while (true) {
        if (files == null) {
          events.forward(Time.monotonicNow());
        }
        final boolean ready = poll();
        monitor.update(Time.monotonicNow());
        counters.setFailures(failures.count());
        Engine.Tally tally = engine.takeTally();
        counters.update(tally);
        String state = tally.mapsDone + " / " + settings.maps + " copied.";
        context.getStatus().setStateString(state);
        context.getCopyPhase().setStatus(state);
        if (ready || tally.mapsDone == settings.maps) {
          return ready;
        }
        context.getCopyPhase().set((float) tally.mapsDone / settings.maps);
      }
    }
  }

  private void enterSortPhase() throws IOException {
    context.getCopyPhase().complete();
    context.getStatus().setPhase(TaskStatus.Phase.SORT);
    context.getReduceTask().statusUpdate(context.getUmbilical());
  }

  private void announce(Map<TaskAttemptID, MapOutputFile> files) throws IOException {
    if (files.size() != settings.maps) {
      throw new IOException(files.size() + " of " + settings.maps + " maps left an output");
    }
    for (Map.Entry<TaskAttemptID, MapOutputFile> map : files.entrySet()) {
      Path file = context.getLocalFS().makeQualified(map.getValue().getOutputFile());
      engine.readFrom(map.getKey().getTaskID().getId(), file.toUri().getPath());
    }
  }

  private boolean poll() throws IOException, InterruptedException {
    if (Thread.interrupted()) {
      throw new InterruptedException("interrupted during the shuffle");
    }
    // Only a call on the reporter holds off the task's timeout and sends the fetch failures.
    context.getReporter().progress();
    return records.poll();
  }

  /** Settles the counters and frees the engine. A second call does nothing. */
  void close() throws IOException {
    if (!isClosed) {
      isClosed = true;
      engine.stop("the shuffle has been closed");
      counters.update(engine.takeTally());
    }
  }
}
