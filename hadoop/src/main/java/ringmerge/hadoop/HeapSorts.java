package ringmerge.hadoop;

import java.io.IOException;
import java.util.Arrays;
import org.apache.hadoop.io.DataOutputBuffer;

/** Sorts in Java, for a map whose output is small or whose engine fails to start. */
final class HeapSorts implements Sorts {
  private static final int UNSORTED = -1;

  private final JobComparator order;
  private final Batch[] slots = {new Batch(0), new Batch(0)};
  /** For each slot, the offset of the next record to read, or UNSORTED before the first read. */
  private final int[] positions = {UNSORTED, UNSORTED};
  private final DataOutputBuffer framed = new DataOutputBuffer();

  HeapSorts(JobComparator order) {
    this.order = order;
  }

  @Override
  public synchronized void add(int slot, Batch batch) {
    Batch all = slots[slot];
    if (all.bytes.length - all.length < batch.length) {
      all.bytes = Arrays.copyOf(all.bytes, all.length + Math.max(batch.length, all.length / 4));
    }
    System.arraycopy(batch.bytes, 0, all.bytes, all.length, batch.length);
    all.length += batch.length;
    all.records += batch.records;
  }

  @Override
  public synchronized long read(int slot, byte[] into) throws IOException {
    if (positions[slot] == UNSORTED) {
      Batch unsorted = slots[slot];
      slots[slot] = new Batch(unsorted.length);
      unsorted.sortInto(slots[slot], order);
      positions[slot] = 0;
    }
    Batch sorted = slots[slot];
    int start = positions[slot];
    if (start == sorted.length) {
      slots[slot] = new Batch(0);
      positions[slot] = UNSORTED;
      return -1;
    }
    int partition = sorted.partitionOf(start);
    framed.reset();
    while (start < sorted.length && sorted.partitionOf(start) == partition
        && framed.getLength() < BatchIterator.BATCH_BYTES) {
      start = sorted.writeRecord(start, framed);
    }
    positions[slot] = start;
    System.arraycopy(framed.getData(), 0, into, 0, framed.getLength());
    return (long) partition << Integer.SIZE | framed.getLength();
  }
}
