package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.RawComparator;

/** Checks with the job's comparator that no key is less than the key before it. */
final class OrderCheck {
  private static final int SHOWN_BYTES_MAX = 40;
  /** Sampling checks the first PERIOD_KEYS keys, then SAMPLED_KEYS of every PERIOD_KEYS. */
  private static final int PERIOD_KEYS = 4096;
  private static final int SAMPLED_KEYS = 64;

  private final RawComparator<?> comparator;
  private final boolean samples;
  private long keys;
  /** A copy of the last key that was checked, or null before the first. */
  private BytesWritable previous;

  OrderCheck(RawComparator<?> comparator, boolean samples) {
    this.comparator = comparator;
    this.samples = samples;
  }

  void accept(byte[] bytes, int offset, int length) throws IOException {
    if (samples && ++keys > PERIOD_KEYS && keys % PERIOD_KEYS >= SAMPLED_KEYS) {
      return;
    }
    if (previous == null) {
      previous = new BytesWritable();
    } else if (comparator.compare(
        previous.getBytes(), 0, previous.getLength(), bytes, offset, length) > 0) {
      throw new Engine.UnsortedException("the engine's key order is not that of the comparator "
          + comparator.getClass().getName() + ": "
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
