package ringmerge.hadoop;

import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapreduce.MRConfig;

/**
 * Updates Hadoop's shuffle counters, and the counter group {@code ringmerge}.
 *
 * <p>Hadoop limits the counters and groups of a whole job, and a reduce cannot see how many the
 * other tasks use. So our counters replace the six that the stock shuffle always creates under
 * {@link #ERRORS}. Of those six, the plugin creates only IO_ERROR, and only after an error.
 * Invariant: the plugin creates at most six counters outside Hadoop's framework groups.
 */
final class TaskCounters {
  static final String ERRORS = "Shuffle Errors";

  private static final String GROUP = "ringmerge";

  private final Context<?, ?> context;
  private long fetchErrors;
  private boolean wasNative;

  TaskCounters(Context<?, ?> context) {
    this.context = context;
  }

  /**
   * Counts the map only if the job uses our shuffle too. The stock shuffle creates its six error
   * counters, so NATIVE_MAPS would be a seventh.
   */
  static void countNativeMap(JobConf conf, Reporter reporter) {
    String shuffle = conf.getTrimmed(MRConfig.SHUFFLE_CONSUMER_PLUGIN);
    if (RingmergeShuffle.class.getName().equals(shuffle)) {
      reporter.getCounter(GROUP, "NATIVE_MAPS").setValue(1);
    }
  }

  void startNative() {
    wasNative = true;
    set("NATIVE_TASKS", 1);
    set("DELEGATED_TASKS", 0);
  }

  /** Resets the fetch counters, since the stock shuffle refetches. The spill counters stay. */
  void startDelegated() {
    set("NATIVE_TASKS", 0);
    set("DELEGATED_TASKS", 1);
    set("DELEGATED_AFTER_START", wasNative ? 1 : 0);
    setFetched(0, 0);
    setFailures(0);
  }

  void update(Engine.Tally tally) {
    setFetched(tally.mapsDone - tally.mapsSkipped, tally.storedBytes);
    context.getSpilledRecordsCounter().setValue(tally.spilledRecords);
    set("SCRATCH_BYTES_WRITTEN", tally.scratchBytesWritten);
  }

  void setFailures(long failures) {
    context.getFailedShuffleCounter().setValue(failures);
    setFetchErrors(failures);
  }

  void setFetchErrors(long errors) {
    if (errors != fetchErrors) {
      fetchErrors = errors;
      context.getReporter().getCounter(ERRORS, "IO_ERROR").setValue(errors);
    }
  }

  private void setFetched(long maps, long bytes) {
    context.getShuffledMapsCounter().setValue(maps);
    context.getMergedMapOutputsCounter().setValue(maps);
    context.getReduceShuffleBytes().setValue(bytes);
  }

  private void set(String name, long value) {
    context.getReporter().getCounter(GROUP, name).setValue(value);
  }
}
