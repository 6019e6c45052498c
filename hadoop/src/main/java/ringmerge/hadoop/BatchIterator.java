package ringmerge.hadoop;

import java.io.Closeable;
import java.io.IOException;
import java.io.InterruptedIOException;
import java.util.Arrays;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.util.Progress;
import org.apache.hadoop.util.Progressable;

/**
 * Hadoop's view of the merged records, which arrive in batches as one stream of
 * {@link Records}.
 *
 * <p>A batch may end inside a record. {@link #next} returns false only when the source reports the
 * end of the stream; if the stream stops for any other reason, it throws.
 */
final class BatchIterator implements RawKeyValueIterator {
  /** The maximum size of a batch. The JNI library has the same constant. */
  static final int BATCH_BYTES = 256 << 10;

  /** Where the batches come from. */
  interface Source {
    /** Returns a batch's size, 0 if none is ready after a short wait, or -1 at the stream's end. */
    int read(byte[] into, int offset) throws IOException;

    float shareRead() throws IOException;
  }

  private final Source source;
  private final Progressable task;
  private final Closeable onEnd;
  private final OrderCheck order;
  private final Prefix given = new Prefix();
  private final DataInputBuffer key = new DataInputBuffer();
  private final DataInputBuffer value = new DataInputBuffer();
  private final Progress progress = new Progress();
  private byte[] bytes = new byte[0];
  /** The unread bytes are from position up to limit. */
  private int position;
  private int limit;
  /** Where the first record starts whose order has not been checked. */
  private int checked;
  private boolean ended;

  /**
   * Closes {@code onEnd} at the end of the stream, on an error, or when this iterator is closed.
   *
   * @param order sees each batch before the reducer does, or is null
   */
  BatchIterator(Source source, OrderCheck order, Progressable task, Closeable onEnd) {
    this.task = task;
    this.order = order;
    this.source = source;
    this.onEnd = onEnd;
  }

  @Override
  public boolean next() throws IOException {
    if (limit - position < nextRecordBytes() && !awaitRecord()) {
      return false;
    }
    int keyBytes = Records.keyBytes(bytes, position);
    int valueBytes = Records.valueBytes(bytes, position);
    int keyAt = position + Records.HEADER_BYTES;
    key.reset(bytes, keyAt, keyBytes);
    value.reset(bytes, keyAt + keyBytes, valueBytes);
    position = keyAt + keyBytes + valueBytes;
    return true;
  }

  private long nextRecordBytes() {
    return Records.size(bytes, position, limit);
  }

  private boolean awaitRecord() throws IOException {
    boolean more = false;
    try {
      while (!ended && limit - position < nextRecordBytes()) {
        if (Thread.currentThread().isInterrupted()) {
          throw new InterruptedIOException("interrupted while waiting for merged records");
        }
        poll();
      }
      if (ended && position != limit) {
        throw new IOException("the merged records end inside a record");
      }
      more = !ended;
      return more;
    } finally {
      if (!more) {
        close();
      }
    }
  }

  /** Waits briefly for a batch or the stream's end, and returns whether either arrived. */
  boolean poll() throws IOException {
    makeRoom();
    int count = source.read(bytes, limit);
    // Until the reducer reports progress, only this call prevents the task's timeout and gets fetch
    // failures sent to the application master.
    task.progress();
    ended = count < 0;
    limit += Math.max(count, 0);
    progress.set(ended ? 1 : source.shareRead());
    while (order != null && limit - checked >= Records.size(bytes, checked, limit)) {
      order.accept(bytes, checked + Records.HEADER_BYTES, Records.keyBytes(bytes, checked));
      checked += (int) Records.size(bytes, checked, limit);
    }
    return count != 0;
  }

  /** Makes room in the buffer for the rest of the next record and one more batch. */
  private void makeRoom() {
    dropGiven();
    int size = Math.toIntExact(Math.max(nextRecordBytes(), 4096) + BATCH_BYTES);
    if (size > bytes.length) {
      bytes = Arrays.copyOf(bytes, size);
    }
  }

  /** Adds the consumed bytes to {@code given}, and moves the unread bytes to the front. */
  private void dropGiven() {
    if (position > 0) {
      given.add(bytes, 0, position);
      System.arraycopy(bytes, position, bytes, 0, limit - position);
      limit -= position;
      checked = Math.max(checked - position, 0);
      position = 0;
    }
  }

  /**
   * Frees the buffer, and returns the length and checksum of the records that {@link #next} has
   * returned. The iterator must not be read afterwards.
   */
  Prefix abandon() {
    dropGiven();
    bytes = new byte[0];
    limit = 0;
    key.reset(bytes, 0);
    value.reset(bytes, 0);
    return given;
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
    return progress;
  }

  @Override
  public void close() throws IOException {
    onEnd.close();
  }
}
