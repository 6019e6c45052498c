package ringmerge.hadoop;

import java.io.Closeable;
import java.io.IOException;
import java.io.OutputStream;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.io.compress.CodecPool;
import org.apache.hadoop.io.compress.CompressionCodec;
import org.apache.hadoop.io.compress.CompressionOutputStream;
import org.apache.hadoop.io.compress.Compressor;
import org.apache.hadoop.mapred.IFileOutputStream;
import org.apache.hadoop.mapred.IndexRecord;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapreduce.CryptoUtils;

/**
 * Writes consecutive IFile segments, like Hadoop's IFile.Writer, but from records that are already
 * in IFile format. The codec, the checksum and the cipher are Hadoop's own.
 */
final class SegmentWriter implements Closeable {
  /** A segment's records, without the end marker. */
  interface Content {
    void writeTo(OutputStream out) throws IOException;
  }

  private static final byte[] END_MARKER = {-1, -1};
  /** Hadoop's block codecs split a longer write into chunks, which few other readers support. */
  private static final int WRITE_BYTES_MAX = 32 << 10;

  private final JobConf conf;
  private final CompressionCodec codec;
  private final FSDataOutputStream file;
  private final int cipherBytes;

  SegmentWriter(SortSettings settings, FSDataOutputStream file) throws IOException {
    conf = settings.context.getJobConf();
    codec = settings.codec;
    this.file = file;
    cipherBytes = CryptoUtils.cryptoPadding(conf);
  }

  IndexRecord write(Content content) throws IOException {
    final long start = file.getPos();
    FSDataOutputStream encrypted = CryptoUtils.wrapIfNecessary(conf, file, false);
    IFileOutputStream checked = new IFileOutputStream(encrypted);
    // Hadoop, too, writes plain bytes if the codec has no compressor.
    Compressor compressor = codec == null ? null : CodecPool.getCompressor(codec);
    Plain plain;
    try {
      if (compressor == null) {
        plain = new Plain(checked).fill(content);
      } else {
        compressor.reset();
        CompressionOutputStream compressed = codec.createOutputStream(checked, compressor);
        plain = new Plain(compressed).fill(content);
        compressed.finish();
        compressed.resetState();
      }
    } finally {
      CodecPool.returnCompressor(compressor);
    }
    checked.finish();
    if (encrypted != file) {
      encrypted.close();
    }
    return new IndexRecord(start, plain.bytes + cipherBytes, file.getPos() - start);
  }

  @Override
  public void close() throws IOException {
    file.close();
  }

  /** Counts a segment's bytes before they are compressed. */
  private static final class Plain extends OutputStream {
    private final OutputStream out;
    long bytes;

    Plain(OutputStream out) {
      this.out = out;
    }

    Plain fill(Content content) throws IOException {
      content.writeTo(this);
      write(END_MARKER);
      return this;
    }

    @Override
    public void write(int value) throws IOException {
      out.write(value);
      bytes++;
    }

    @Override
    public void write(byte[] from, int offset, int length) throws IOException {
      for (int done = 0; done < length; done += WRITE_BYTES_MAX) {
        out.write(from, offset + done, Math.min(length - done, WRITE_BYTES_MAX));
      }
      bytes += length;
    }
  }
}
