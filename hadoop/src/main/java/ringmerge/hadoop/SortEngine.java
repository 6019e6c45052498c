package ringmerge.hadoop;

import java.io.IOException;

/**
 * A map's sorts in the native engine, with their threads and memory.
 *
 * <p>The handle is a native pointer. The JNI library relies on it being used only under this
 * object's lock, and never after it is freed.
 */
final class SortEngine implements Sorts {
  long spilledRecords;
  long scratchBytesWritten;
  long peakMemoryBytes;
  /** Empty unless io_uring or direct I/O was refused. */
  String fallbacks = "";

  private final SortSettings settings;
  private final Batch sorted = new Batch(0);
  private long handle;

  SortEngine(SortSettings settings) throws IOException, DelegateException {
    NativeLibrary.load();
    this.settings = settings;
    handle = open(settings);
  }

  @Override
  public synchronized void add(int slot, Batch batch) throws IOException {
    if (settings.comparator == null) {
      push(handle(), slot, batch.bytes, batch.length);
    } else {
      batch.sortInto(sorted, settings.comparator);
      push(handle(), slot, sorted.bytes, sorted.length);
    }
  }

  @Override
  public synchronized long read(int slot, byte[] into) throws IOException {
    return batch(handle(), slot, into);
  }

  /** Discards both sorts, and starts a new engine with the current settings. */
  synchronized void restart() throws IOException {
    handle();
    close();
    handle = open(settings);
  }

  /** Frees the engine's threads and memory, and adds its statistics to this object's fields. */
  synchronized void close() throws IOException {
    long last = handle;
    handle = 0;
    if (last != 0) {
      try {
        fallbacks = tally(last, this);
      } finally {
        free(last);
      }
    }
  }

  /** The JNI library calls this by name. */
  private void count(long spilled, long scratchBytes, long peakBytes) {
    spilledRecords += spilled;
    scratchBytesWritten += scratchBytes;
    peakMemoryBytes = Math.max(peakMemoryBytes, peakBytes);
  }

  private long handle() throws IOException {
    if (handle == 0) {
      throw new IOException("the collector has been closed");
    }
    return handle;
  }

  private static native long open(SortSettings settings) throws IOException;

  private static native void push(long handle, int slot, byte[] batch, int length)
      throws IOException;

  private static native long batch(long handle, int slot, byte[] into) throws IOException;

  private static native String tally(long handle, SortEngine into) throws IOException;

  private static native void free(long handle) throws IOException;
}
