package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.RawComparator;

/** Checks with the job's own comparator that no key of the merged stream is less than the last. */
final class OrderCheck {
  private static final int SHOWN_BYTES_MAX = 40;

  private final RawComparator<?> comparator;
  /** A copy of the previous key, or null before the first. */
  private BytesWritable previous;

  OrderCheck(RawComparator<?> comparator) {
    this.comparator = comparator;
  }

  void accept(byte[] bytes, int offset, int length) throws IOException {
    if (previous == null) {
      previous = new BytesWritable();
    } else if (comparator.compare(
        previous.getBytes(), 0, previous.getLength(), bytes, offset, length) > 0) {
      throw new Engine.UnsortedException("the declared order is not that of "
          + comparator.getClass().getName() + ", by which the merged records are not sorted: "
          + show(previous.getBytes(), 0, previous.getLength()) + " comes before "
          + show(bytes, offset, length));
    }
    previous.set(bytes, offset, length);
  }

  private static String show(byte[] bytes, int offset, int length) {
    BytesWritable shown = new BytesWritable();
    shown.set(bytes, offset, Math.min(length, SHOWN_BYTES_MAX));
    return "[" + shown + (length > SHOWN_BYTES_MAX ? " ...]" : "]");
  }
}
