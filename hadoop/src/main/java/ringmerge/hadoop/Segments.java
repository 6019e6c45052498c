package ringmerge.hadoop;

import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.io.InterruptedIOException;
import java.io.OutputStream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.mapred.IFileInputStream;
import org.apache.hadoop.util.Progressable;

/** Reads one partition of a map's output in Java. */
final class Segments {
  private static final int BUFFER_BYTES = 64 << 10;

  private Segments() {}

  /** Copies the stored bytes, checksum included, and fails if that checksum is wrong. */
  static void copy(InputStream in, long storedBytes, OutputStream out, Configuration conf,
      Progressable task) throws IOException {
    // Do not close this stream: that would close the connection too.
    IFileInputStream checked = new IFileInputStream(in, storedBytes, conf);
    byte[] buffer = new byte[BUFFER_BYTES];
    for (long left = storedBytes; left > 0; ) {
      if (Thread.currentThread().isInterrupted()) {
        throw new InterruptedIOException("interrupted while reading a map output");
      }
      int count = checked.readWithChecksum(buffer, 0, (int) Math.min(left, buffer.length));
      if (count < 0) {
        throw new EOFException("the map output ends " + left + " bytes early");
      }
      out.write(buffer, 0, count);
      left -= count;
      task.progress();
    }
  }
}
