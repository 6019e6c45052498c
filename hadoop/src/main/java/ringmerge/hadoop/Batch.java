package ringmerge.hadoop;

import java.io.DataOutput;
import java.io.IOException;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.WritableUtils;
import org.apache.hadoop.util.MergeSort;

/**
 * Some of a map's records on their way to the engine, as {@link Records}. Each key starts with its
 * partition, big-endian.
 */
final class Batch {
  static final int PARTITION_BYTES = Integer.BYTES;
  /** What comes before a record's own key. */
  static final int HEAD_BYTES = Records.HEADER_BYTES + PARTITION_BYTES;
  /** A batch is handed on once it has this much. */
  static final int FULL_BYTES = 1 << 20;
  /** The engine takes a record of this size in any budget. */
  static final int RECORD_BYTES_MAX = 1 << 20;

  byte[] bytes;
  int length;
  int records;
  /** Whether a record that is too large for the engine follows the others, at {@link #length}. */
  boolean endsWithLargeRecord;

  Batch(int capacity) {
    bytes = new byte[capacity];
  }

  /** The record that fills it usually fits too. */
  Batch() {
    this(FULL_BYTES + FULL_BYTES / 16);
  }

  static int partitionAt(byte[] bytes, int key) {
    return Integer.reverseBytes(Records.intAt(bytes, key));
  }

  int partitionOf(int record) {
    return partitionAt(bytes, record + Records.HEADER_BYTES);
  }

  /** Writes a record as an IFile has it, and returns where the next one starts. */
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

  /** Copies the records into {@code sorted}, in order. Equal keys keep theirs. */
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
