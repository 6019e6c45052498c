package ringmerge.hadoop;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.zip.CRC32;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.util.Progressable;

/** The length and checksum of a stream's first records, framed as in {@link Records}. */
final class Prefix implements Resumption {
  private final CRC32 checksum = new CRC32();
  private long bytes;

  void add(byte[] data, int offset, int length) {
    checksum.update(data, offset, length);
    bytes += length;
  }

  private void add(DataInputBuffer field) {
    add(field.getData(), field.getPosition(), length(field));
  }

  long bytes() {
    return bytes;
  }

  @Override
  public void skipIn(StableMerge records, Progressable task) throws IOException {
    Prefix skipped = new Prefix();
    ByteBuffer header = ByteBuffer.allocate(Records.HEADER_BYTES).order(ByteOrder.LITTLE_ENDIAN);
    while (skipped.bytes < bytes && records.next()) {
      header.putInt(0, length(records.getKey())).putInt(Integer.BYTES, length(records.getValue()));
      skipped.add(header.array(), 0, header.capacity());
      skipped.add(records.getKey());
      skipped.add(records.getValue());
      task.progress();
    }
    if (skipped.bytes != bytes || skipped.checksum.getValue() != checksum.getValue()) {
      throw new IOException("the refetched records differ from those that the reducer has"
          + " received; keys are out of order, or a rerun map wrote different records");
    }
  }

  private static int length(DataInputBuffer field) {
    return field.getLength() - field.getPosition();
  }
}
