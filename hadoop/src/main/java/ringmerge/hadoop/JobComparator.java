package ringmerge.hadoop;

import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.util.Progressable;

/**
 * The job's sort comparator as the engine's order. The JNI library calls it by name, and on one
 * thread at a time, so the comparator need not be safe for threads.
 *
 * <p>Many comparators never return 0, so as to keep equal keys out of one group. Such a tie shows
 * as the same sign whichever key comes first, and counts as equal here.
 */
final class JobComparator {
  /** Where the JNI library puts the keys of each call. It holds two of the engine's longest. */
  final byte[] inbox = new byte[128 << 10];

  private final RawComparator<?> comparator;
  private final Progressable task;
  private boolean isProbed;
  private boolean hidesTies;

  JobComparator(RawComparator<?> comparator, Progressable task) {
    this.comparator = comparator;
    this.task = task;
  }

  /** Calls the comparator only once, unless it has been seen to hide a tie. */
  int compare(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
    if (!isProbed) {
      isProbed = true;
      compareBothWays(a, startA, lengthA, a, startA, lengthA);
    }
    return hidesTies
        ? compareBothWays(a, startA, lengthA, b, startB, lengthB)
        : comparator.compare(a, startA, lengthA, b, startB, lengthB);
  }

  /** Whether the first key is certainly the greater. */
  boolean isAfter(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
    return comparator.compare(a, startA, lengthA, b, startB, lengthB) > 0
        && compareBothWays(a, startA, lengthA, b, startB, lengthB) > 0;
  }

  /** Compares the two keys in the inbox. */
  int compareInbox(int lengthA, int lengthB) {
    return compareBothWays(inbox, 0, lengthA, inbox, lengthA, lengthB);
  }

  /** What keys that are out of order may mean. */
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
