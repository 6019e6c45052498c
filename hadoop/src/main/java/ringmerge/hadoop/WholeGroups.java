package ringmerge.hadoop;

import java.io.IOException;
import java.util.Arrays;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.util.Progressable;

/**
 * Buffers each group of the combiner's grouping comparator until the group is complete.
 *
 * <p>The stock shuffle cannot reproduce the engine's combined records. So if the engine fails, the
 * task can resume only at a group boundary, and the reducer must not have seen part of a group.
 */
final class WholeGroups implements BatchIterator.Source {
  /** A larger group is passed on in parts. */
  private static final int HELD_BYTES_MAX = 4 << 20;

  private final BatchIterator.Source source;
  private final RawComparator<?> order;
  private final RawComparator<?> grouping;
  private byte[] bytes = new byte[0];
  /** Bytes from position to released are being passed on. Those from there to limit are held. */
  private int position;
  private int released;
  private int limit;
  /** The start and end of the last complete record. They are equal until a record arrives. */
  private int last;
  private int lastEnd;
  private byte[] releasedKey;
  private long releasedBytes;
  private long releasedGroups;
  private float shareRead;
  private boolean isInsideGroup;
  private boolean ended;

  WholeGroups(BatchIterator.Source source, RawComparator<?> order, RawComparator<?> grouping) {
    this.source = source;
    this.order = order;
    this.grouping = grouping;
  }

  @Override
  public int read(byte[] into, int offset) throws IOException {
    if (position == released && !ended) {
      receive();
    }
    int count = Math.min(released - position, BatchIterator.BATCH_BYTES);
    System.arraycopy(bytes, position, into, offset, count);
    position += count;
    return count == 0 && ended ? -1 : count;
  }

  /** Returns a cached value, so that released records can still be read after the engine stops. */
  @Override
  public float shareRead() {
    return shareRead;
  }

  private void receive() throws IOException {
    makeRoom();
    shareRead = source.shareRead();
    int count = source.read(bytes, limit);
    ended = count < 0;
    limit += Math.max(count, 0);
    int lastReleased = -1;
    while (limit - lastEnd >= Records.size(bytes, lastEnd, limit)) {
      int next = lastEnd;
      boolean startsGroup = last != next && grouping.compare(
          bytes, last + Records.HEADER_BYTES, Records.keyBytes(bytes, last),
          bytes, next + Records.HEADER_BYTES, Records.keyBytes(bytes, next)) != 0;
      if (startsGroup || next - released > HELD_BYTES_MAX) {
        lastReleased = last;
        released = next;
        releasedGroups += startsGroup ? 1 : 0;
        isInsideGroup = !startsGroup;
      }
      last = next;
      lastEnd += (int) Records.size(bytes, next, limit);
    }
    if (lastReleased >= 0) {
      int key = lastReleased + Records.HEADER_BYTES;
      releasedKey = Arrays.copyOfRange(bytes, key, key + Records.keyBytes(bytes, lastReleased));
    }
    if (ended) {
      released = limit;
      isInsideGroup = true;
    }
    releasedBytes += released;
  }

  /** Moves the held bytes to the front, and makes room for a batch after them. */
  private void makeRoom() {
    if (released > 0) {
      System.arraycopy(bytes, released, bytes, 0, limit - released);
      limit -= released;
      last -= released;
      lastEnd -= released;
      position = released = 0;
    }
    if (bytes.length - limit < BatchIterator.BATCH_BYTES) {
      bytes = Arrays.copyOf(bytes, limit + limit / 4 + 2 * BatchIterator.BATCH_BYTES);
    }
  }

  /** How to resume after {@code given}, the prefix of this stream that the reducer has read. */
  Resumption after(Prefix given) {
    return (records, task) -> {
      if (isInsideGroup || given.bytes() != releasedBytes) {
        throw new IOException("the reducer has received part of a combined group");
      }
      if (skipReleasedGroups(records, task) != releasedGroups) {
        throw new IOException("the refetched groups differ from those that the reducer received");
      }
    };
  }

  private long skipReleasedGroups(StableMerge records, Progressable task) throws IOException {
    byte[] group = null;
    long groups = 0;
    while (records.next()) {
      DataInputBuffer key = records.getKey();
      if (group == null || compare(grouping, key, group) != 0) {
        if (compare(order, key, releasedKey) > 0 && compare(grouping, key, releasedKey) != 0) {
          records.repeat();
          break;
        }
        group = Arrays.copyOfRange(key.getData(), key.getPosition(), key.getLength());
        groups++;
      }
      task.progress();
    }
    return groups;
  }

  private static int compare(RawComparator<?> comparator, DataInputBuffer key, byte[] other) {
    return comparator.compare(key.getData(), key.getPosition(), key.getLength() - key.getPosition(),
        other, 0, other.length);
  }
}
