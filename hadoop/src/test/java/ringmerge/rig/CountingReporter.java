package ringmerge.rig;

import org.apache.hadoop.mapred.Counters;
import org.apache.hadoop.mapred.InputSplit;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapreduce.StatusReporter;

/** Keeps a task's counters and drops its progress reports. */
final class CountingReporter extends StatusReporter implements Reporter {
  final Counters counters = new Counters();

  @Override
  public Counters.Counter getCounter(Enum<?> name) {
    return counters.findCounter(name);
  }

  @Override
  public Counters.Counter getCounter(String group, String name) {
    return counters.findCounter(group, name);
  }

  @Override
  public void incrCounter(Enum<?> name, long amount) {
    getCounter(name).increment(amount);
  }

  @Override
  public void incrCounter(String group, String name, long amount) {
    getCounter(group, name).increment(amount);
  }

  @Override
  public InputSplit getInputSplit() {
    throw new UnsupportedOperationException("a reduce task has no input split");
  }

  @Override
  public float getProgress() {
    return 0;
  }

  @Override
  public void progress() {}

  @Override
  public void setStatus(String status) {}
}
