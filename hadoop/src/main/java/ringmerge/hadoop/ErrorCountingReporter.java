package ringmerge.hadoop;

import org.apache.hadoop.mapred.Counters.Counter;
import org.apache.hadoop.mapred.InputSplit;
import org.apache.hadoop.mapred.Reporter;

/**
 * Wraps the task's reporter for the stock shuffle. Its six error counters are summed in one private
 * counter, which is not among the task's counters. {@link TaskCounters} says why.
 */
final class ErrorCountingReporter implements Reporter {
  private final Reporter task;
  private final Counter errors = new Counter();

  ErrorCountingReporter(Reporter task) {
    this.task = task;
  }

  long errors() {
    return errors.getValue();
  }

  @Override
  public Counter getCounter(String group, String name) {
    return TaskCounters.ERRORS.equals(group) ? errors : task.getCounter(group, name);
  }

  @Override
  public Counter getCounter(Enum<?> name) {
    return task.getCounter(name);
  }

  @Override
  public void incrCounter(String group, String name, long amount) {
    task.incrCounter(group, name, amount);
  }

  @Override
  public void incrCounter(Enum<?> name, long amount) {
    task.incrCounter(name, amount);
  }

  @Override
  public InputSplit getInputSplit() {
    return task.getInputSplit();
  }

  @Override
  public float getProgress() {
    return task.getProgress();
  }

  @Override
  public void progress() {
    task.progress();
  }

  @Override
  public void setStatus(String status) {
    task.setStatus(status);
  }
}
