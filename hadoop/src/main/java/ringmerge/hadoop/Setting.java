package ringmerge.hadoop;

import org.apache.hadoop.mapred.JobConf;

/** Reads a job's numeric setting, and names the setting in the error if its value is invalid. */
final class Setting {
  private Setting() {}

  /**
   * The number may have a suffix such as m or g. {@code expected} describes the valid range in the
   * error message.
   */
  static long number(JobConf conf, String name, long unset, long min, long max, String expected)
      throws DelegateException {
    String problem = name + " is \"" + conf.get(name) + "\"; give " + expected;
    try {
      long value = conf.getLongBytes(name, unset);
      if (value < min || value > max) {
        throw new DelegateException(problem);
      }
      return value;
    } catch (IllegalArgumentException | IndexOutOfBoundsException e) {
      throw new DelegateException(problem);
    }
  }
}
