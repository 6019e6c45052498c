package ringmerge.hadoop;

import java.io.File;
import java.util.Arrays;
import org.apache.hadoop.io.compress.CompressionCodec;
import org.apache.hadoop.io.compress.DefaultCodec;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.MapOutputCollector.Context;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.util.QuickSort;
import org.apache.hadoop.util.ReflectionUtils;

/** The settings of a map's sort. */
class SortSettings extends TaskSettings {
  static final String SMALL = "ringmerge.map.small";

  /** The engine's limit on a key's length, minus the partition prefix. */
  private static final int KEY_BYTES_MAX = (64 << 10) - Batch.PARTITION_BYTES;
  /** A lower limit under KeyFieldBasedComparator, whose sort keys can be many times longer. */
  private static final int FIELDS_KEY_BYTES_MAX = 4 << 10;

  final Context context;
  final int partitions;
  final boolean isEncrypted;
  final boolean hasCombiner;
  /** How many sorts the engine runs at once. */
  final int sorts;
  /** Null unless the map's output is compressed. */
  final CompressionCodec codec;
  final int keyBytesMax;
  /** A map with less output than this is sorted in Java. */
  final long smallBytes;
  /** The buffered bytes at which the stock collector spills, and so runs the combiner. */
  final long spillBytes;
  final int spillsForFinalCombine;

  SortSettings(Context context) throws DelegateException {
    super(context.getJobConf(), TaskKind.MAP, context.getMapTask().getTaskID(),
        context.getJobConf().get(MRConfig.FRAMEWORK_NAME, MRConfig.LOCAL_FRAMEWORK_NAME)
            .equals(MRConfig.LOCAL_FRAMEWORK_NAME));
    this.context = context;
    NativeLibrary.find();
    JobConf conf = context.getJobConf();
    String sorter = conf.getTrimmed("map.sort.class", QuickSort.class.getName());
    if (!sorter.equals(QuickSort.class.getName())) {
      throw new DelegateException("the job has its own map.sort.class, " + sorter);
    }
    float spillShare = conf.getFloat(MRJobConfig.MAP_SORT_SPILL_PERCENT, 0.8f);
    if (!(spillShare > 0 && spillShare <= 1)) {
      throw new DelegateException(MRJobConfig.MAP_SORT_SPILL_PERCENT + " is " + spillShare
          + "; give more than 0, and at most 1");
    }
    spillBytes = (long) (MemoryBudget.sortBufferBytes(conf) * (double) spillShare);
    spillsForFinalCombine = Math.max(2, conf.getInt(MRJobConfig.MAP_COMBINE_MIN_SPILLS, 3));
    smallBytes =
        Setting.number(conf, SMALL, Batch.FULL_BYTES, 0, Batch.FULL_BYTES, "a size from 0 to 1m");
    partitions = conf.getNumReduceTasks();
    isEncrypted = CryptoUtils.isEncryptedSpillEnabled(conf);
    hasCombiner =
        conf.getCombinerClass() != null || conf.get(MRJobConfig.COMBINE_CLASS_ATTR) != null;
    sorts = hasCombiner ? 2 : 1;
    codec = conf.getCompressMapOutput()
        ? ReflectionUtils.newInstance(conf.getMapOutputCompressorClass(DefaultCodec.class), conf)
        : null;
    keyBytesMax = order.name.equals("key-fields") ? FIELDS_KEY_BYTES_MAX : KEY_BYTES_MAX;
    if (order.basis == KeyOrder.Basis.JAVA) {
      comparator = newJobComparator();
    }
  }

  final JobComparator newJobComparator() {
    return new JobComparator(
        new PartitionOrder(context.getJobConf().getOutputKeyComparator()), context.getReporter());
  }

  /** The free space of the scratch directory that has the most. */
  long freeDiskBytes() {
    return Arrays.stream(scratchDirs).mapToLong(dir -> new File(dir).getUsableSpace()).max()
        .getAsLong();
  }

  @Override
  public String toString() {
    return (memoryBytes >> 20) + " MiB, " + threads + " threads, order "
        + (comparator == null ? order.name : "java") + ", codec "
        + (codec == null ? "none" : codec.getClass().getName()) + (isEncrypted ? ", encrypted" : "")
        + (hasCombiner ? ", combiner" : "");
  }
}
