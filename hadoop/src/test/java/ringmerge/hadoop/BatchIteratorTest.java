package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static ringmerge.hadoop.BatchIterator.BATCH_BYTES;

import java.io.IOException;
import java.io.InterruptedIOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.function.IntSupplier;
import org.apache.hadoop.io.ByteWritable;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.RawComparator;
import org.junit.jupiter.api.Test;

class BatchIteratorTest {
  private int closes;

  @Test
  void recordsSurviveAnyCutIntoBatches() throws IOException {
    for (int seed = 0; seed < 50; seed++) {
      Random random = new Random(seed);
      List<byte[]> fields = new ArrayList<>();
      for (int i = 2 * random.nextInt(200); i > 0; i--) {
        fields.add(new byte[random.nextInt(random.nextInt(50) == 0 ? 3 * BATCH_BYTES : 20)]);
        random.nextBytes(fields.get(fields.size() - 1));
      }
      int[] sizes = {0, 1, 7, 4096, BATCH_BYTES};
      BatchIterator records = over(encode(fields), () -> sizes[random.nextInt(sizes.length)]);
      for (int i = 0; i < fields.size(); i += 2) {
        assertTrue(records.next(), "seed " + seed);
        assertArrayEquals(fields.get(i), unread(records.getKey()), "seed " + seed);
        assertArrayEquals(fields.get(i + 1), unread(records.getValue()), "seed " + seed);
      }
      assertFalse(records.next());
      assertEquals(1, records.getProgress().get());
      assertEquals(seed + 1, closes);
    }
  }

  @Test
  void streamThatEndsInsideRecordIsAnError() {
    ByteBuffer whole = encode(List.of(new byte[2], new byte[3]));
    for (int length = 1; length < whole.limit(); length++) {
      assertThrows(IOException.class, over(whole.slice(0, length), () -> 4)::next);
      assertEquals(length, closes);
    }
  }

  @Test
  void interruptEndsTheWait() {
    Thread.currentThread().interrupt();
    assertThrows(InterruptedIOException.class, over(ByteBuffer.allocate(8), () -> 0)::next);
    assertTrue(Thread.interrupted());
    assertEquals(1, closes);
  }

  @Test
  void reducerHasOnlyWholeGroupsWheneverTheEngineStops() throws IOException {
    // Each group is longer than a batch, so its release takes reads that the engine has no part in.
    int groupRecords = 400;
    List<byte[]> fields = new ArrayList<>();
    for (int i = 0; i < 4 * groupRecords; i++) {
      fields.addAll(List.of(new byte[] {(byte) (i / groupRecords)}, new byte[1000]));
    }
    RawComparator<?> order = new ByteWritable.Comparator();
    for (int stop = 0; stop < 14; stop++) {
      Stream engine = new Stream(encode(fields), () -> BATCH_BYTES);
      engine.callsLeft = stop;
      BatchIterator records =
          new BatchIterator(new WholeGroups(engine, order, order), null, () -> {}, () -> {});
      int[] given = {0};
      assertThrows(IOException.class, () -> {
        while (records.next()) {
          given[0]++;
        }
      });
      assertEquals(0, given[0] % groupRecords, "stopped after " + stop + " calls");
      assertEquals(stop >= 4, given[0] > 0);
    }
  }

  private BatchIterator over(ByteBuffer stream, IntSupplier batchBytes) {
    return new BatchIterator(new Stream(stream, batchBytes), null, () -> {}, () -> closes++);
  }

  /** Stands in for the engine, which stops after {@link #callsLeft} calls. */
  private static final class Stream implements BatchIterator.Source {
    private final ByteBuffer stream;
    private final IntSupplier batchBytes;
    private long callsLeft = Long.MAX_VALUE;

    Stream(ByteBuffer stream, IntSupplier batchBytes) {
      this.stream = stream;
      this.batchBytes = batchBytes;
    }

    @Override
    public int read(byte[] into, int offset) throws IOException {
      countCall();
      assertTrue(into.length - offset >= BATCH_BYTES);
      if (!stream.hasRemaining()) {
        return -1;
      }
      int count = Math.min(stream.remaining(), batchBytes.getAsInt());
      stream.get(into, offset, count);
      return count;
    }

    @Override
    public float shareRead() throws IOException {
      countCall();
      return 0.5f;
    }

    private void countCall() throws IOException {
      if (callsLeft-- <= 0) {
        throw new IOException("the engine has stopped");
      }
    }
  }

  /** The fields are a key, its value, the next key and so on. */
  private static ByteBuffer encode(List<byte[]> fields) {
    int size = fields.stream().mapToInt(field -> Integer.BYTES + field.length).sum();
    ByteBuffer stream = ByteBuffer.allocate(size).order(ByteOrder.LITTLE_ENDIAN);
    for (int i = 0; i < fields.size(); i += 2) {
      stream.putInt(fields.get(i).length).putInt(fields.get(i + 1).length);
      stream.put(fields.get(i)).put(fields.get(i + 1));
    }
    return stream.flip();
  }

  static byte[] unread(DataInputBuffer buffer) {
    return Arrays.copyOfRange(buffer.getData(), buffer.getPosition(), buffer.getLength());
  }
}
