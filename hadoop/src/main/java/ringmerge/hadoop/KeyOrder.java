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
 * The order in which the engine merges a job's keys; the JNI library reads these fields by name.
 * Classes are matched exactly, because a subclass may compare or serialize in any way.
 */
final class KeyOrder {
  static final String DECLARED = "ringmerge.key.order";

  /** How the order was determined. */
  enum Basis {
    /** Hadoop's own key and comparator. */
    BUILT_IN,
    /**
     * One of {@link KnownKeys}. {@link OrderCheck} checks a sample of the keys, in case another
     * release of the program sorts them differently.
     */
    KNOWN,
    /** Declared in a setting. {@link OrderCheck} verifies it for every key. */
    DECLARED,
    /** The job's own comparator decides. */
    JAVA
  }

  private static final String JAVA = "java";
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

  /** One of raw, java, long-decreasing and key-fields, or a key type. */
  final String name;
  final Basis basis;
  /** The name of the setting that declared the order, or else ringmerge.key.order. */
  final String declaredBy;
  final String fieldOptions;
  final byte[] fieldSeparator;

  private KeyOrder(String name, Basis basis, String declaredBy, JobConf conf) {
    this.name = name;
    this.basis = name.equals(JAVA) ? Basis.JAVA : basis;
    this.declaredBy = declaredBy;
    fieldOptions = conf.get(KeyFieldBasedComparator.COMPARATOR_OPTIONS, "");
    fieldSeparator = conf.get(MRJobConfig.MAP_OUTPUT_KEY_FIELD_SEPARATOR, "\t").getBytes(UTF_8);
  }

  static KeyOrder of(JobConf conf, TaskKind kind) {
    Class<?> key = conf.getMapOutputKeyClass();
    Object serialization = new SerializationFactory(conf).getSerialization(key);
    boolean isWritable =
        serialization != null && serialization.getClass() == WritableSerialization.class;
    // If the job sets a comparator, look up that class and not the key class: a site-wide order for
    // the key class must not apply to a job that sorts it differently.
    String ofClass = DECLARED + "." + conf.getTrimmed(MRJobConfig.KEY_COMPARATOR, key.getName());
    for (String setting : new String[] {DECLARED, ofClass}) {
      String declared = conf.getTrimmed(setting, "");
      // A map cannot restart within its attempt, so it does not trust a declared native order.
      if (kind == TaskKind.MAP ? declared.equals(JAVA) : !declared.isEmpty()) {
        return new KeyOrder(declared, Basis.DECLARED, setting, conf);
      }
    }
    Class<?> comparator = conf.getOutputKeyComparator().getClass();
    String builtIn = isWritable ? builtIn(key, comparator) : null;
    String known = isWritable ? KnownKeys.orderOf(key, comparator) : null;
    return builtIn != null
        ? new KeyOrder(builtIn, Basis.BUILT_IN, DECLARED, conf)
        : new KeyOrder(known != null ? known : JAVA, Basis.KNOWN, DECLARED, conf);
  }

  private static String builtIn(Class<?> key, Class<?> comparator) {
    if (key == LongWritable.class && comparator == LongWritable.DecreasingComparator.class) {
      return "long-decreasing";
    }
    if (key == Text.class && (comparator == KeyFieldBasedComparator.class
        || comparator == org.apache.hadoop.mapred.lib.KeyFieldBasedComparator.class)) {
      return "key-fields";
    }
    return comparator == STOCK_COMPARATORS.get(key) && !zerosTie(key) ? key.getName() : null;
  }

  /**
   * Whether this Hadoop release treats -0.0 and 0.0 as equal keys. Older releases do, because they
   * compare with Java's operators. The engine does not.
   */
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
}
