package ringmerge.hadoop;

import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.util.Progressable;

/**
 * Adapts the job's sort comparator for the engine. The JNI library calls its methods by name, on
 * one thread at a time, so the comparator need not be thread-safe.
 *
 * <p>Many comparators never return 0, to keep equal keys in separate groups. They return the same
 * sign for both argument orders instead. This class treats such a hidden tie as equality.
 */
final class JobComparator {
  /** The JNI library copies each call's keys here. It holds two keys of the maximum length. */
  final byte[] inbox = new byte[128 << 10];

  private final RawComparator<?> comparator;
  private final Progressable task;
  private boolean isProbed;
  private boolean hidesTies;

  JobComparator(RawComparator<?> comparator, Progressable task) {
    this.comparator = comparator;
    this.task = task;
  }

  /** Compares once, or in both argument orders if the comparator has been seen to hide a tie. */
  int compare(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
    if (!isProbed) {
      isProbed = true;
      compareBothWays(a, startA, lengthA, a, startA, lengthA);
    }
    return hidesTies
        ? compareBothWays(a, startA, lengthA, b, startB, lengthB)
        : comparator.compare(a, startA, lengthA, b, startB, lengthB);
  }

  /** Whether the first key is strictly greater. A hidden tie gives false. */
  boolean isAfter(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
    return comparator.compare(a, startA, lengthA, b, startB, lengthB) > 0
        && compareBothWays(a, startA, lengthA, b, startB, lengthB) > 0;
  }

  /** Compares the two keys in the inbox. */
  int compareInbox(int lengthA, int lengthB) {
    return compareBothWays(inbox, 0, lengthA, inbox, lengthA, lengthB);
  }

  /** The likely causes of out-of-order keys, for an error message. */
  String contradiction() {
    return (comparator instanceof PartitionOrder ? ((PartitionOrder) comparator).keys : comparator)
        .getClass().getName() + " may contradict itself, as on NaN or where a"
        + " subtraction overflows; or a combiner has changed or reordered its keys";
  }

  Tournament tournament(int inputs, int keysMax) {
    return new Tournament(this, inputs, keysMax, task);
  }

  private int compareBothWays(byte[] a, int startA, int lengthA, byte[] b, int startB,
      int lengthB) {
    int order = Integer.signum(comparator.compare(a, startA, lengthA, b, startB, lengthB));
    if (order != 0
        && order != -Integer.signum(comparator.compare(b, startB, lengthB, a, startA, lengthA))) {
      hidesTies = true;
      return 0;
    }
    return order;
  }
}
