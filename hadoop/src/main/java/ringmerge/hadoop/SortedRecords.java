package ringmerge.hadoop;

import java.io.IOException;
import java.io.OutputStream;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.WritableComparator;
import org.apache.hadoop.io.WritableUtils;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.util.Progress;
import org.apache.hadoop.util.Progressable;

/** Reads one of a map's sorts. As an iterator, it gives the current partition's records. */
final class SortedRecords implements RawKeyValueIterator {
  /** Room for a full batch, plus one record of the maximum size. */
  static final int BUFFER_BYTES = BatchIterator.BATCH_BYTES + Batch.RECORD_BYTES_MAX + 64;

  private static final int END = Integer.MAX_VALUE;

  private final Sorts sorts;
  private final int slot;
  private final Progressable task;
  private final byte[] bytes;
  private final DataInputBuffer key = new DataInputBuffer();
  private final DataInputBuffer value = new DataInputBuffer();
  /** The unread bytes are from position up to limit, and are of one partition. */
  private int position;
  private int limit;
  private int batchPartition = -1;
  private int partition = -1;

  SortedRecords(Sorts sorts, int slot, byte[] buffer, Progressable task) {
    this.sorts = sorts;
    this.slot = slot;
    this.task = task;
    bytes = buffer;
  }

  /** Skips the rest of this partition, and moves to the next one that has records. */
  boolean nextPartition() throws IOException {
    while (batchPartition == partition) {
      readBatch();
    }
    partition = batchPartition;
    return partition != END;
  }

  int partition() {
    return partition;
  }

  /** Writes the current partition as IFile records. */
  void copyTo(OutputStream out) throws IOException {
    for (; batchPartition == partition; readBatch()) {
      out.write(bytes, position, limit - position);
    }
  }

  @Override
  public boolean next() throws IOException {
    if (position == limit && batchPartition == partition) {
      readBatch();
    }
    if (batchPartition != partition) {
      return false;
    }
    int keyBytes = readLength();
    int valueBytes = readLength();
    key.reset(bytes, position, keyBytes);
    value.reset(bytes, position + keyBytes, valueBytes);
    position += keyBytes + valueBytes;
    return true;
  }

  private int readLength() throws IOException {
    byte first = bytes[position];
    int length = first >= 0 ? first : WritableComparator.readVInt(bytes, position);
    position += WritableUtils.decodeVIntSize(first);
    return length;
  }

  private void readBatch() throws IOException {
    long batch;
    do {
      batch = sorts.read(slot, bytes);
      task.progress();
    } while (batch == 0);
    batchPartition = batch < 0 ? END : (int) (batch >> Integer.SIZE);
    position = 0;
    limit = batch < 0 ? 0 : (int) batch;
  }

  @Override
  public DataInputBuffer getKey() {
    return key;
  }

  @Override
  public DataInputBuffer getValue() {
    return value;
  }

  @Override
  public Progress getProgress() {
    return new Progress();
  }

  @Override
  public void close() {}
}
