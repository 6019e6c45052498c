package ringmerge.hadoop;

import java.io.IOException;

/**
 * One reduce in the native engine, with its threads and memory.
 *
 * <p>The handle is a native pointer. The JNI library relies on it being used only under this
 * object's lock, and never after it is freed. No call blocks for long, unless the job's comparator
 * or combiner blocks inside {@link #read}.
 */
final class Engine implements BatchIterator.Source, TaskWatch.Watched {
  /** The reduce's progress and statistics. The JNI library writes the numeric fields by name. */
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
    /** slowestHost and fallbacks are set when the engine stops. Either may be empty. */
    String slowestHost = "";
    String fallbacks = "";
  }

  /** Keys are out of order. The JNI library throws this class by name. */
  static final class UnsortedException extends IOException {
    private static final long serialVersionUID = 1;

    UnsortedException(String message) {
      super(message);
    }
  }

  /** A local map output does not match its checksum. The JNI library throws this class by name. */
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

  /** Stops fetching from a map attempt. The reduce still waits for that map's output. */
  synchronized void withdrawAttempt(String attempt) throws IOException {
    withdraw(handle(), attempt);
  }

  /** Counts a map as done with no records, unless it is done already. */
  synchronized void skipMap(int map) throws IOException {
    skip(handle(), map);
  }

  /** The fetch failures since the last call, as three strings each: attempt, host and problem. */
  synchronized String[] takeFailures() throws IOException {
    return failures(handle());
  }

  /** The maps that have been fetched since the last call. */
  synchronized int[] takeFetched() throws IOException {
    return fetched(handle());
  }

  /** Returns the current tally, or the final one if the engine has stopped. */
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

  /** Frees memory by stopping the engine. {@link Failover} then continues the task without it. */
  @Override
  public void giveWay(String why) throws IOException {
    stop(why);
  }

  /** Cancels the reduce, and returns once its threads have ended and its memory is freed. */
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
