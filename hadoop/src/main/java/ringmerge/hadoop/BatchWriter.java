package ringmerge.hadoop;

import java.io.DataOutputStream;
import java.io.IOException;
import java.util.Arrays;
import org.apache.hadoop.io.serializer.SerializationFactory;
import org.apache.hadoop.io.serializer.Serializer;
import org.apache.hadoop.mapred.JobConf;

/** Serializes a mapper's or a combiner's records into batches. Not thread-safe. */
final class BatchWriter<K, V> {
  /** Takes a batch, and returns an empty one. */
  interface Sink {
    Batch exchange(Batch full) throws IOException;
  }

  private final Class<K> keyClass;
  private final Class<V> valueClass;
  private final Serializer<K> keys;
  private final Serializer<V> values;
  private final int keyBytesMax;
  private final Sink sink;
  private final Output output = new Output();
  private Batch batch = new Batch();

  @SuppressWarnings("unchecked")
  BatchWriter(SortSettings settings, Sink sink) throws IOException {
    this.sink = sink;
    keyBytesMax = settings.keyBytesMax;
    JobConf conf = settings.context.getJobConf();
    keyClass = (Class<K>) conf.getMapOutputKeyClass();
    valueClass = (Class<V>) conf.getMapOutputValueClass();
    SerializationFactory serializations = new SerializationFactory(conf);
    keys = serializations.getSerializer(keyClass);
    keys.open(output);
    values = serializations.getSerializer(valueClass);
    values.open(output);
  }

  /** The batch being filled, which the sink has not received yet. */
  Batch openBatch() {
    return batch;
  }

  /** Returns the size of the key and value. If a serializer throws, the record is not added. */
  int write(K key, V value, int partition) throws IOException {
    checkClass("key", key, keyClass);
    checkClass("value", value, valueClass);
    final int start = batch.length;
    int keyAt = output.end = start + Batch.HEAD_BYTES;
    keys.serialize(key);
    int keyBytes = output.end - keyAt;
    values.serialize(value);
    int size = output.end - keyAt;

    byte[] bytes = batch.bytes;
    Records.putInt(bytes, start, Batch.PARTITION_BYTES + keyBytes);
    Records.putInt(bytes, start + Integer.BYTES, size - keyBytes);
    Records.putInt(bytes, start + Records.HEADER_BYTES, Integer.reverseBytes(partition));
    if (keyBytes > keyBytesMax || size > Batch.RECORD_BYTES_MAX) {
      batch.endsWithLargeRecord = true;
    } else {
      batch.length = output.end;
      batch.records++;
    }
    if (batch.length >= Batch.FULL_BYTES || batch.endsWithLargeRecord) {
      flush();
    }
    return size;
  }

  void flush() throws IOException {
    Batch full = batch;
    // If the sink throws, it may still be reading the full batch, so that must not be reused.
    batch = new Batch(Batch.HEAD_BYTES);
    batch = sink.exchange(full);
  }

  private static void checkClass(String role, Object found, Class<?> expected) throws IOException {
    if (found.getClass() != expected) {
      throw new IOException("Type mismatch in " + role + " from map: expected " + expected.getName()
          + ", received " + found.getClass().getName());
    }
  }

  /**
   * Appends to the batch. As a DataOutputStream, it needs no wrapper for Writables, and unlike its
   * superclass it takes no lock.
   */
  private final class Output extends DataOutputStream {
    int end;

    Output() {
      super(null);
      out = this;
    }

    @Override
    public void write(int value) {
      room(1)[end++] = (byte) value;
    }

    @Override
    public void write(byte[] from, int offset, int length) {
      System.arraycopy(from, offset, room(length), end, length);
      end += length;
    }

    @Override
    public void flush() {}

    @Override
    public void close() {}

    private byte[] room(int length) {
      if (length > batch.bytes.length - end) {
        int needed = Math.addExact(end, length);
        batch.bytes = Arrays.copyOf(batch.bytes, Math.max(needed, end + end / 2));
      }
      return batch.bytes;
    }
  }
}
