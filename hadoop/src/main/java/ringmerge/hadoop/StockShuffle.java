package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.TaskStatus;
import org.apache.hadoop.mapreduce.task.reduce.MergeManager;
import org.apache.hadoop.mapreduce.task.reduce.Shuffle;
import org.apache.hadoop.util.Progress;

/** Runs Hadoop's own shuffle for a task, in whichever phase that task has reached. */
final class StockShuffle<K, V> {
  private final Context<K, V> context;
  private final TaskCounters counters;
  private Shuffle<K, V> shuffle;
  private StableMergeManager<K, V> stableMerges;

  StockShuffle(Context<K, V> context, TaskCounters counters) {
    this.context = context;
    this.counters = counters;
  }

  /** Runs the whole stock shuffle, from the first record. */
  RawKeyValueIterator run() throws IOException, InterruptedException {
    shuffle = new Shuffle<>();
    return fetchAndMerge();
  }

  /**
   * Returns the records after those that the reducer got from the engine. Only Hadoop's fetchers
   * are used, because its merge is not stable and may run the combiner.
   */
  RawKeyValueIterator resumeAfter(Resumption given) throws IOException, InterruptedException {
    stableMerges = new StableMergeManager<>(context);
    shuffle = new Shuffle<K, V>() {
      @Override
      @SuppressWarnings("rawtypes") // Hadoop declares the parameter so.
      protected MergeManager<K, V> createMergeManager(Context ignored) {
        return stableMerges;
      }
    };
    boolean resumed = false;
    try {
      StableMerge records = (StableMerge) fetchAndMerge();
      given.skipIn(records, context.getReporter());
      resumed = true;
      return records;
    } finally {
      if (!resumed) {
        close();
      }
    }
  }

  private RawKeyValueIterator fetchAndMerge() throws IOException, InterruptedException {
    TaskStatus.Phase phase = context.getStatus().getPhase();
    ErrorCountingReporter reporter = new ErrorCountingReporter(context.getReporter());
    counters.startDelegated();
    // Completing a phase a second time would move the task's progress past its last phase.
    shuffle.init(new Context<>(context.getReduceId(), context.getJobConf(), context.getLocalFS(),
        context.getUmbilical(), context.getLocalDirAllocator(), reporter, context.getCodec(),
        context.getCombinerClass(), context.getCombineCollector(),
        context.getSpilledRecordsCounter(), context.getReduceCombineInputCounter(),
        context.getShuffledMapsCounter(), context.getReduceShuffleBytes(),
        context.getFailedShuffleCounter(), context.getMergedMapOutputsCounter(),
        context.getStatus(),
        phase == TaskStatus.Phase.SHUFFLE ? context.getCopyPhase() : new Progress(),
        phase == TaskStatus.Phase.REDUCE ? new Progress() : context.getMergePhase(),
        context.getReduceTask(), context.getMapOutputFile(), context.getLocalMapFiles()));
    try {
      return shuffle.run();
    } finally {
      counters.setFetchErrors(reporter.errors());
      if (phase == TaskStatus.Phase.REDUCE) {
        context.getStatus().setPhase(phase);
      }
    }
  }

  void close() {
    if (shuffle != null) {
      shuffle.close();
    }
    if (stableMerges != null) {
      stableMerges.discard();
    }
  }
}
