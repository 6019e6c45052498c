package ringmerge.hadoop;

import java.io.IOException;

/**
 * One reduce in the native engine, with its threads and memory.
 *
 * <p>The handle is a pointer. It is used only under this object's lock and never after it has been
 * freed, which is what the JNI library relies on. No call blocks for long, unless the job's
 * own comparator or combiner does inside {@link #read}.
 */
final class Engine implements BatchIterator.Source, TaskWatch.Watched {
  /** How far the reduce has come. The JNI library writes these fields by name. */
  static final class Tally {
    long mapsDone;
    long mapsSkipped;
    long storedBytes;
    long spilledRecords;
    long scratchBytesWritten;
    long mergesInMemory;
    long mergesToDisk;
    long mergesOnDisk;
    long peakMemoryBytes;
    long pendingIo;
    /** These two are known once the engine has stopped. Either may be empty. */
    String slowestHost = "";
    String fallbacks = "";
  }

  /** Keys are out of order. The JNI library names this class. */
  static final class UnsortedException extends IOException {
    private static final long serialVersionUID = 1;

    UnsortedException(String message) {
      super(message);
    }
  }

  /** A local map output does not match its checksum. The JNI library names this class. */
  static final class DamagedException extends IOException {
    private static final long serialVersionUID = 1;

    DamagedException(String message) {
      super(message);
    }
  }

  /** Volatile so that {@link #isStopped} need not wait for a read. */
  private volatile long handle;
  private Tally latest = new Tally();
  private String whyStopped;

  private Engine(long handle) {
    this.handle = handle;
  }

  static Engine start(EngineSettings settings) throws DelegateException {
    NativeLibrary.load();
    try {
      return new Engine(open(settings));
    } catch (IOException e) {
      throw new DelegateException(e.getMessage());
    }
  }

  synchronized void fetchFrom(int map, String host, String attempt) throws IOException {
    addHost(handle(), map, host, attempt);
  }

  synchronized void readFrom(int map, String file) throws IOException {
    addFile(handle(), map, file);
  }

  /** Stops asking for an attempt. Its map is still awaited. */
  synchronized void withdrawAttempt(String attempt) throws IOException {
    withdraw(handle(), attempt);
  }

  /** Counts a map as done with no records, unless it is done already. */
  synchronized void skipMap(int map) throws IOException {
    skip(handle(), map);
  }

  /** The fetches that have failed since the last call, each as attempt, host and problem. */
  synchronized String[] takeFailures() throws IOException {
    return failures(handle());
  }

  /** The maps that have been fetched since the last call. */
  synchronized int[] takeFetched() throws IOException {
    return fetched(handle());
  }

  /** Once the engine has stopped, this gives its last tally. */
  synchronized Tally takeTally() throws IOException {
    if (handle != 0) {
      latest = new Tally();
      tally(handle, latest);
    }
    return latest;
  }

  @Override
  public synchronized int read(byte[] into, int offset) throws IOException {
    return batch(handle(), into, offset);
  }

  @Override
  public synchronized float shareRead() throws IOException {
    return reduced(handle());
  }

  @Override
  public boolean isStopped() {
    return handle == 0;
  }

  /** {@link Failover} goes on without the engine. */
  @Override
  public void giveWay(String why) throws IOException {
    stop(why);
  }

  /** Cancels what is left and returns once the threads and the memory are gone. */
  @Override
  public synchronized void stop(String why) throws IOException {
    if (handle == 0) {
      return;
    }
    long last = handle;
    try {
      takeTally().slowestHost = slowestHost(last);
      latest.fallbacks = fallbacks(last);
    } finally {
      handle = 0;
      whyStopped = why;
      free(last);
    }
  }

  private long handle() throws IOException {
    if (handle == 0) {
      throw new IOException(whyStopped);
    }
    return handle;
  }

  private static native long open(EngineSettings settings) throws IOException;

  private static native void addHost(long handle, int map, String host, String attempt)
      throws IOException;

  private static native void addFile(long handle, int map, String file) throws IOException;

  private static native void withdraw(long handle, String attempt) throws IOException;

  private static native void skip(long handle, int map) throws IOException;

  private static native String[] failures(long handle) throws IOException;

  private static native int[] fetched(long handle) throws IOException;

  private static native void tally(long handle, Tally into) throws IOException;

  private static native String slowestHost(long handle) throws IOException;

  private static native String fallbacks(long handle) throws IOException;

  private static native int batch(long handle, byte[] into, int offset) throws IOException;

  private static native float reduced(long handle) throws IOException;

  private static native void free(long handle) throws IOException;
}
