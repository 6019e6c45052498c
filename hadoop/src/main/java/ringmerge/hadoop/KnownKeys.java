package ringmerge.hadoop;

import java.util.regex.Pattern;

/**
 * Key classes of programs built on Hadoop that sort in one of the engine's built-in orders. Each is
 * a Writable, and matches only if the job also uses the comparator listed for it.
 */
enum KnownKeys {
  HIVE("bytes", "org.apache.hadoop.hive.ql.io.HiveKey"),
  HBASE("bytes", "org.apache.hadoop.hbase.io.ImmutableBytesWritable"),
  SECONDARY_SORT("raw", "org.apache.hadoop.examples.SecondarySort$IntPair"),
  /** Only for group and join. Pig sorts with other comparators. */
  PIG("raw", "org\\.apache\\.pig\\.impl\\.io\\.Nullable\\w+",
      Pattern.quote("org.apache.pig.backend.hadoop.executionengine.mapReduceLayer"
          + ".JobControlCompiler$Pig")
          + "(Boolean|Int|Long|Float|Double|BigInteger|BigDecimal|DateTime|CharArray|DBA|Tuple|Bag)"
          + "WritableComparator");

  private final String order;
  private final String keyPattern;
  private final String comparatorPattern;

  KnownKeys(String order, String key) {
    this(order, Pattern.quote(key), Pattern.quote(key + "$Comparator"));
  }

  KnownKeys(String order, String keyPattern, String comparatorPattern) {
    this.order = order;
    this.keyPattern = keyPattern;
    this.comparatorPattern = comparatorPattern;
  }

  /** Returns the name of the engine's order for this key and comparator, or null if unknown. */
  static String orderOf(Class<?> key, Class<?> comparator) {
    for (KnownKeys known : values()) {
      if (key.getName().matches(known.keyPattern)
          && comparator.getName().matches(known.comparatorPattern)) {
        return known.order;
      }
    }
    return null;
  }
}
