package ringmerge.hadoop;

import java.io.IOException;
import java.util.Map;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.mapred.MapOutputFile;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapred.TaskStatus;
import org.apache.hadoop.util.Time;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Connects the engine to a reduce task: passes it map completion events, and reports its progress,
 * counters and fetch failures. This runs on the task's thread, between polls for the first records.
 */
final class NativeShuffle {
  private static final Logger LOG = LoggerFactory.getLogger(NativeShuffle.class);

  final BatchIterator records;

  private final Context<?, ?> context;
  private final EngineSettings settings;
  private final TaskCounters counters;
  private final Engine engine;
  private final Timeline timeline;
  /** Null unless the job has a combiner. */
  private final WholeGroups wholeGroups;
  /** Null until the engine has been closed. */
  private String summary;

  NativeShuffle(Context<?, ?> context, EngineSettings settings, TaskCounters counters)
      throws DelegateException {
    this.context = context;
    this.settings = settings;
    this.counters = counters;
    timeline = new Timeline(settings.maps, Time.monotonicNow());
    RawComparator<?> comparator = context.getJobConf().getOutputKeyComparator();
    KeyOrder.Basis basis = settings.order.basis;
    final OrderCheck order = basis == KeyOrder.Basis.DECLARED || basis == KeyOrder.Basis.KNOWN
        ? new OrderCheck(comparator, basis == KeyOrder.Basis.KNOWN) : null;
    engine = Engine.start(settings);
    counters.startNative();
    wholeGroups = settings.combiner == null
        ? null : new WholeGroups(engine, comparator, settings.combiner.grouping);
    records = new BatchIterator(
        wholeGroups != null ? wholeGroups : engine, order, context.getReporter(), this::close);
  }

  /** Returns once the final merge has begun. */
  RawKeyValueIterator run() throws IOException, InterruptedException, DelegateException {
    boolean running = false;
    try {
      TaskWatch.start(engine, settings.budget, TaskKind.REDUCE, Thread.currentThread());
      boolean ready = copy();
      timeline.handleAllFetched(Time.monotonicNow());
      enterSortPhase();
      while (!ready) {
        ready = poll();
        logWait(engine.takeTally());
      }
      timeline.handleFirstRecords(Time.monotonicNow());
      if (settings.combiner != null) {
        settings.combiner.freeBuffers();
      }
      running = true;
      return records;
    } finally {
      if (!running) {
        close();
      }
    }
  }

  /** Waits until every map is fetched, and returns whether the first records are ready too. */
  private boolean copy() throws IOException, InterruptedException, DelegateException {
    Map<TaskAttemptID, MapOutputFile> files = context.getLocalMapFiles();
    if (files != null) {
      announce(files);
    }
    FetchFailures failures = new FetchFailures(context.getJobConf());
    MapEvents events = new MapEvents(context, engine, failures, timeline);
    try (FetchMonitor monitor = new FetchMonitor(context, engine, failures, settings.tls)) {
      while (true) {
        if (files == null) {
          events.forward(Time.monotonicNow());
        }
        final boolean ready = poll();
        for (int map : engine.takeFetched()) {
          failures.handleDone(map);
          timeline.handleSettled(map);
        }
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
        logWait(tally);
      }
    }
  }

  private void logWait(Engine.Tally tally) {
    String wait = timeline.pollWait(tally, Time.monotonicNow());
    if (wait != null) {
      LOG.info("ringmerge is still shuffling: {}", wait);
    }
  }

  private void enterSortPhase() throws IOException {
    context.getCopyPhase().complete();
    context.getStatus().setPhase(TaskStatus.Phase.SORT);
    context.getReduceTask().statusUpdate(context.getUmbilical());
  }

  private void announce(Map<TaskAttemptID, MapOutputFile> files) throws IOException {
    if (files.size() != settings.maps) {
      throw new IOException(
          "found output files for only " + files.size() + " of " + settings.maps + " maps");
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
    return records.poll();
  }

  /** How to resume after {@code given}, the prefix that the reducer read from {@link #records}. */
  Resumption resumption(Prefix given) {
    return wholeGroups != null && settings.combiner.hasCombined()
        ? wholeGroups.after(given) : given;
  }

  /** The summary for the task's log. Null until {@link #close} has been called. */
  String summary() {
    return summary;
  }

  /** Frees the engine and sets the final counters. A second call does nothing. */
  void close() throws IOException {
    if (summary == null) {
      summary = "the engine did not shut down cleanly";
      engine.stop("the shuffle has been closed");
      counters.update(engine.takeTally());
      summary = timeline.summary(engine.takeTally(), Time.monotonicNow());
    }
  }
}
