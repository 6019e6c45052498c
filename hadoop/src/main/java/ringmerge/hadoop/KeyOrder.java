package ringmerge.hadoop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.HashMap;
import java.util.Map;
import org.apache.hadoop.io.BooleanWritable;
import org.apache.hadoop.io.ByteWritable;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.DoubleWritable;
import org.apache.hadoop.io.FloatWritable;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.NullWritable;
import org.apache.hadoop.io.ShortWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.io.VIntWritable;
import org.apache.hadoop.io.VLongWritable;
import org.apache.hadoop.io.WritableComparator;
import org.apache.hadoop.io.serializer.SerializationFactory;
import org.apache.hadoop.io.serializer.WritableSerialization;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedComparator;

/**
 * The native order that sorts as the job's comparator does; the JNI library reads these fields by
 * name. Classes are matched exactly, because a subclass may compare or serialize in any way.
 */
final class KeyOrder {
  static final String DECLARED = "ringmerge.key.order";

  private static final Map<Class<?>, Class<?>> STOCK_COMPARATORS = new HashMap<>();

  static {
    STOCK_COMPARATORS.put(Text.class, Text.Comparator.class);
    STOCK_COMPARATORS.put(BytesWritable.class, BytesWritable.Comparator.class);
    STOCK_COMPARATORS.put(BooleanWritable.class, BooleanWritable.Comparator.class);
    STOCK_COMPARATORS.put(ByteWritable.class, ByteWritable.Comparator.class);
    STOCK_COMPARATORS.put(ShortWritable.class, ShortWritable.Comparator.class);
    STOCK_COMPARATORS.put(IntWritable.class, IntWritable.Comparator.class);
    STOCK_COMPARATORS.put(LongWritable.class, LongWritable.Comparator.class);
    STOCK_COMPARATORS.put(FloatWritable.class, FloatWritable.Comparator.class);
    STOCK_COMPARATORS.put(DoubleWritable.class, DoubleWritable.Comparator.class);
    STOCK_COMPARATORS.put(NullWritable.class, NullWritable.Comparator.class);
    STOCK_COMPARATORS.put(VIntWritable.class, WritableComparator.class);
    STOCK_COMPARATORS.put(VLongWritable.class, WritableComparator.class);
  }

  /** One of raw, long-decreasing and key-fields, or a key type. */
  final String name;
  /** Whether the name is the user's word, which {@link OrderCheck} has to confirm. */
  final boolean isDeclared;
  final String fieldOptions;
  final byte[] fieldSeparator;

  private KeyOrder(String name, boolean isDeclared, JobConf conf) {
    this.name = name;
    this.isDeclared = isDeclared;
    fieldOptions = conf.get(KeyFieldBasedComparator.COMPARATOR_OPTIONS, "");
    fieldSeparator = conf.get(MRJobConfig.MAP_OUTPUT_KEY_FIELD_SEPARATOR, "\t").getBytes(UTF_8);
  }

  static KeyOrder of(JobConf conf) throws DelegateException {
    String declared = conf.getTrimmed(DECLARED, "");
    return new KeyOrder(declared.isEmpty() ? recognize(conf) : declared, !declared.isEmpty(), conf);
  }

  private static String recognize(JobConf conf) throws DelegateException {
    Class<?> key = conf.getMapOutputKeyClass();
    Object serialization = new SerializationFactory(conf).getSerialization(key);
    if (!STOCK_COMPARATORS.containsKey(key)
        || serialization == null || serialization.getClass() != WritableSerialization.class) {
      throw unknown("the key class " + key.getName() + " is not a built-in Writable");
    }
    Class<?> comparator = conf.getOutputKeyComparator().getClass();
    if (key == LongWritable.class && comparator == LongWritable.DecreasingComparator.class) {
      return "long-decreasing";
    }
    if (key == Text.class && (comparator == KeyFieldBasedComparator.class
        || comparator == org.apache.hadoop.mapred.lib.KeyFieldBasedComparator.class)) {
      return "key-fields";
    }
    if (comparator != STOCK_COMPARATORS.get(key)) {
      throw unknown("the comparator " + comparator.getName() + " is not the stock one");
    }
    if (zerosTie(key)) {
      throw new DelegateException("this release of Hadoop sorts -0.0 and 0.0 as equal");
    }
    return key.getName();
  }

  /** Older releases compare floating-point keys with the operators, and the engine does not. */
  private static boolean zerosTie(Class<?> key) {
    WritableComparator comparator;
    if (key == FloatWritable.class) {
      comparator = new FloatWritable.Comparator();
    } else if (key == DoubleWritable.class) {
      comparator = new DoubleWritable.Comparator();
    } else {
      return false;
    }
    byte[] negativeZero = {Byte.MIN_VALUE, 0, 0, 0, 0, 0, 0, 0};
    byte[] zero = new byte[negativeZero.length];
    return comparator.compare(negativeZero, 0, zero.length, zero, 0, zero.length) == 0;
  }

  private static DelegateException unknown(String what) {
    return new DelegateException(
        what + "; if it sorts as its bytes or as a built-in type, set " + DECLARED);
  }
}
