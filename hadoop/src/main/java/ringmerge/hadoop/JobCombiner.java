package ringmerge.hadoop;

import java.io.IOException;
import java.util.Arrays;
import java.util.BitSet;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.DataOutputBuffer;
import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.io.WritableUtils;
import org.apache.hadoop.mapred.IFile;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.Reducer;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.Task.CombineValuesIterator;
import org.apache.hadoop.util.Progress;
import org.apache.hadoop.util.ReflectionUtils;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Runs the job's combiner over what the engine spills, as Hadoop's MergeManagerImpl does. The JNI
 * library calls its methods by name, to implement ForeignCombiner in src/merge/foreign.rs.
 *
 * <p>Invariant: the output has exactly the input's key groups, in the same order. If the combiner
 * breaks that, its output is discarded and the input is spilled uncombined.
 */
final class JobCombiner<K, V> {
  private static final Logger LOG = LoggerFactory.getLogger(JobCombiner.class);
  /** The size of an IFile's end marker and checksum. */
  private static final int TRAILER_BYTES = 6;

  final RawComparator<K> grouping;

  private final Context<K, V> context;
  private final JobConf conf;
  /** A Streaming combiner starts a process for each batch, so batches are large. */
  private final long batchBytes = Math.min(Runtime.getRuntime().maxMemory() / 16, 16 << 20);
  private DataOutputBuffer input = new DataOutputBuffer();
  private DataOutputBuffer output = new DataOutputBuffer();
  private int readBytes;
  private boolean hasCombined;
  private boolean changesKeys;

  @SuppressWarnings("unchecked")
  JobCombiner(Context<K, V> context) {
    this.context = context;
    conf = context.getJobConf();
    grouping = conf.getCombinerKeyGroupingComparator();
  }

  boolean write(byte[] records) throws IOException {
    input.write(records);
    return input.getLength() >= batchBytes;
  }

  void combine() throws IOException {
    if (!changesKeys) {
      changesKeys = !outputHasGroups(runCombiner());
      hasCombined |= !changesKeys;
      if (changesKeys) {
        LOG.warn("ringmerge spills without the job's combiner, because by the job's comparator its"
            + " output does not have its input's keys in their order");
      }
    }
    if (changesKeys) {
      IFile.Writer<K, V> writer = newWriter();
      for (Input records = new Input(); records.next(); ) {
        writer.append(records.getKey(), records.getValue());
      }
      writer.close();
    }
    input.reset();
    readBytes = 0;
  }

  byte[] read(int bytesMax) {
    int start = readBytes;
    readBytes = Math.min(start + bytesMax, output.getLength() - TRAILER_BYTES);
    return Arrays.copyOfRange(output.getData(), start, readBytes);
  }

  /** Whether any combiner output was used, so that the records may differ from the maps' own. */
  boolean hasCombined() {
    return hasCombined;
  }

  void freeBuffers() {
    input = new DataOutputBuffer();
    output = new DataOutputBuffer();
  }

  /** Returns the offsets in the input at which groups start. */
  @SuppressWarnings("unchecked")
  private BitSet runCombiner() throws IOException {
    BitSet groups = new BitSet();
    IFile.Writer<K, V> writer = newWriter();
    context.getCombineCollector().setWriter(writer);
    try (Reducer<K, V, K, V> combiner =
        ReflectionUtils.newInstance(context.getCombinerClass(), conf)) {
      Input records = new Input();
      CombineValuesIterator<K, V> values = new CombineValuesIterator<>(records, grouping,
          (Class<K>) conf.getMapOutputKeyClass(), (Class<V>) conf.getMapOutputValueClass(), conf,
          Reporter.NULL, context.getReduceCombineInputCounter());
      for (; values.more(); values.nextKey()) {
        groups.set(records.start);
        combiner.reduce(values.getKey(), values, context.getCombineCollector(), Reporter.NULL);
      }
    }
    writer.close();
    return groups;
  }

  @SuppressWarnings("unchecked")
  private IFile.Writer<K, V> newWriter() throws IOException {
    output.reset();
    return new IFile.Writer<>(conf, new FSDataOutputStream(output, null),
        (Class<K>) conf.getMapOutputKeyClass(), (Class<V>) conf.getMapOutputValueClass(), null,
        null);
  }

  private boolean outputHasGroups(BitSet groups) throws IOException {
    DataInputBuffer records = new DataInputBuffer();
    records.reset(output.getData(), output.getLength());
    int group = -1;
    for (int keyBytes; (keyBytes = WritableUtils.readVInt(records)) >= 0; ) {
      int valueBytes = WritableUtils.readVInt(records);
      if (group < 0 || !isInGroup(group, records.getPosition(), keyBytes)) {
        group = groups.nextSetBit(group + 1);
        if (group < 0 || !isInGroup(group, records.getPosition(), keyBytes)) {
          return false;
        }
      }
      records.skipBytes(keyBytes + valueBytes);
    }
    return groups.nextSetBit(group + 1) < 0;
  }

  private boolean isInGroup(int group, int outputKey, int keyBytes) {
    return grouping.compare(input.getData(), group + Records.HEADER_BYTES,
        Records.keyBytes(input.getData(), group), output.getData(), outputKey, keyBytes) == 0;
  }

  /** Iterates over the records that the engine has passed to {@code write}. */
  private final class Input implements RawKeyValueIterator {
    private final DataInputBuffer key = new DataInputBuffer();
    private final DataInputBuffer value = new DataInputBuffer();
    private int start;
    private int end;

    @Override
    public boolean next() {
      if (end == input.getLength()) {
        return false;
      }
      context.getReporter().progress();
      byte[] bytes = input.getData();
      start = end;
      key.reset(bytes, start + Records.HEADER_BYTES, Records.keyBytes(bytes, start));
      value.reset(bytes, key.getLength(), Records.valueBytes(bytes, start));
      end = value.getLength();
      return true;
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
      return new Progress();
    }

    @Override
    public void close() {}
  }
}
