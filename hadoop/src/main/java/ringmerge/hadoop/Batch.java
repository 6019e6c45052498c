package ringmerge.hadoop;

import java.io.DataOutput;
import java.io.IOException;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.WritableUtils;
import org.apache.hadoop.util.MergeSort;

/**
 * A buffer of map output records for the engine, in the format of {@link Records}. Each key starts
 * with its partition, big-endian.
 */
final class Batch {
  static final int PARTITION_BYTES = Integer.BYTES;
  /** The bytes before a record's serialized key: its two lengths and its partition. */
  static final int HEAD_BYTES = Records.HEADER_BYTES + PARTITION_BYTES;
  /** A batch goes to the sort once it holds this many bytes. */
  static final int FULL_BYTES = 1 << 20;
  /** The engine accepts a record of this size under any memory budget. */
  static final int RECORD_BYTES_MAX = 1 << 20;

  byte[] bytes;
  int length;
  int records;
  /** Whether a record that is too large for the engine follows the others, at {@link #length}. */
  boolean endsWithLargeRecord;

  Batch(int capacity) {
    bytes = new byte[capacity];
  }

  /** Allocates spare capacity, so that the record that crosses FULL_BYTES usually fits. */
  Batch() {
    this(FULL_BYTES + FULL_BYTES / 16);
  }

  static int partitionAt(byte[] bytes, int key) {
    return Integer.reverseBytes(Records.intAt(bytes, key));
  }

  int partitionOf(int record) {
    return partitionAt(bytes, record + Records.HEADER_BYTES);
  }

  /** Writes a record in IFile format, and returns the offset of the next record. */
  int writeRecord(int record, DataOutput out) throws IOException {
    int keyBytes = Records.keyBytes(bytes, record) - PARTITION_BYTES;
    int valueBytes = Records.valueBytes(bytes, record);
    WritableUtils.writeVInt(out, keyBytes);
    WritableUtils.writeVInt(out, valueBytes);
    out.write(bytes, record + HEAD_BYTES, keyBytes + valueBytes);
    return record + HEAD_BYTES + keyBytes + valueBytes;
  }

  void clear() {
    length = records = 0;
    endsWithLargeRecord = false;
  }

  /** Sorts the records into {@code sorted}. The sort is stable. */
  void sortInto(Batch sorted, JobComparator order) {
    int[] starts = new int[records];
    for (int record = 0, start = 0; record < records; record++) {
      starts[record] = start;
      start += (int) Records.size(bytes, start, length);
    }
    int[] inOrder = starts.clone();
    new MergeSort((IntWritable a, IntWritable b) -> order.compare(
        bytes, a.get() + Records.HEADER_BYTES, Records.keyBytes(bytes, a.get()),
        bytes, b.get() + Records.HEADER_BYTES, Records.keyBytes(bytes, b.get())))
        .mergeSort(starts, inOrder, 0, records);

    sorted.clear();
    if (sorted.bytes.length < length) {
      sorted.bytes = new byte[bytes.length];
    }
    for (int start : inOrder) {
      int size = (int) Records.size(bytes, start, length);
      System.arraycopy(bytes, start, sorted.bytes, sorted.length, size);
      sorted.length += size;
    }
    sorted.records = records;
  }
}
