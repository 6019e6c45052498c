package ringmerge.hadoop;

import org.apache.hadoop.io.RawComparator;

/** Orders the keys of a {@link Batch} by their partition, and then by the job's comparator. */
final class PartitionOrder implements RawComparator<Object> {
  private static final int SKIP = Batch.PARTITION_BYTES;

  final RawComparator<?> keys;

  PartitionOrder(RawComparator<?> keys) {
    this.keys = keys;
  }

  @Override
  public int compare(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
    int byPartition = Batch.partitionAt(a, startA) - Batch.partitionAt(b, startB);
    return byPartition != 0 ? byPartition
        : keys.compare(a, startA + SKIP, lengthA - SKIP, b, startB + SKIP, lengthB - SKIP);
  }

  @Override
  public int compare(Object a, Object b) {
    throw new UnsupportedOperationException("only serialized keys have a partition");
  }
}
