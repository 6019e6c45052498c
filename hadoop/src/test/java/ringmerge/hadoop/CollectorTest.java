package ringmerge.hadoop;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.PrivilegedExceptionAction;
import java.util.Iterator;
import java.util.List;
import java.util.Random;
import java.util.function.Function;
import java.util.stream.Stream;
import org.apache.hadoop.examples.SecondarySort.IntPair;
import org.apache.hadoop.examples.WordCount.IntSumReducer;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.DoubleWritable;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.NullWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.io.VLongWritable;
import org.apache.hadoop.io.WritableComparator;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.MapOutputCollector;
import org.apache.hadoop.mapred.MapReduceBase;
import org.apache.hadoop.mapred.MapTask.MapOutputBuffer;
import org.apache.hadoop.mapred.OutputCollector;
import org.apache.hadoop.mapred.Reducer;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.security.TokenCache;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;
import ringmerge.rig.NoForkFileSystem;

/** The collector beside Hadoop's own, on the same records. */
@Timeout(120)
class CollectorTest {
  private static final String COMPARATOR = "mapreduce.job.output.key.comparator.class=";
  private static final String JAVA_ORDER = "ringmerge.key.order=java";
  private static final String NEW_COMBINER = "mapreduce.job.combine.class=";
  private static final String OLD_COMBINER = "mapred.combiner.class=";

  @TempDir
  Path dir;
  private final JobConf conf = new JobConf();
  private Function<Random, Object> keys =
      random -> new Text("Word" + random.nextInt(1 + random.nextInt(20_000)));
  private Function<Random, Object> values = random -> new IntWritable(random.nextInt(9));
  private int records = 40_000;
  /** Runs after each record that the plugin has collected. */
  private Step step = record -> {};

  private interface Step {
    void after(int record) throws Exception;
  }

  @BeforeEach
  void configure() {
    conf.setNumReduceTasks(3);
    set("ringmerge.map.memory=16m", "ringmerge.map.small=0", "mapreduce.task.io.sort.mb=4",
        "fs.file.impl=" + NoForkFileSystem.class.getName(), "fs.file.impl.disable.cache=true");
  }

  @AfterEach
  void noEngineIsLeft() throws Exception {
    EngineThreads.awaitNone();
  }

  private void set(String... settings) {
    Stream.of(settings).map(setting -> setting.split("=", 2))
        .forEach(setting -> conf.set(setting[0], setting[1]));
  }

  private StandInMap newMap(int attempt) throws Exception {
    conf.setMapOutputKeyClass(keys.apply(new Random()).getClass());
    conf.setMapOutputValueClass(values.apply(new Random()).getClass());
    return new StandInMap(conf, dir, attempt);
  }

  private StandInMap run(StandInMap map, MapOutputCollector<Object, Object> collector, Step step)
      throws Exception {
    collector.init(map.context);
    try {
      Random random = new Random(1);
      for (int record = 0; record < records; record++) {
        Object key = keys.apply(random);
        // Some partitions stay empty.
        int partition = Math.floorMod(key.hashCode(), conf.getNumReduceTasks()) & ~2;
        collector.collect(key, values.apply(random), partition);
        step.after(record);
      }
      collector.flush();
    } finally {
      collector.close();
    }
    return map;
  }

  private StandInMap ours() throws Exception {
    StandInMap map = newMap(0);
    return run(map, new NativeCollector<>(new SortSettings(map.context)), step);
  }

  private StandInMap assertAsStock(StandInMap ours) throws Exception {
    StandInMap stock = run(newMap(0), new MapOutputBuffer<>(), record -> {});
    List<String> expected = stock.records().stream().sorted().toList();
    assertTrue(expected.equals(ours.records().stream().sorted().toList()), "other records");
    assertEquals(records, ours.counter(TaskCounter.MAP_OUTPUT_RECORDS));
    assertTrue(ours.counter(TaskCounter.SPILLED_RECORDS) >= expected.size());
    assertEquals(List.of("file.out", "file.out.index"), files(ours));
    return stock;
  }

  private static List<String> files(StandInMap map) throws IOException {
    try (Stream<Path> files = Files.walk(map.dir)) {
      return files.filter(Files::isRegularFile).map(file -> file.getFileName().toString()).sorted()
          .toList();
    }
  }

  @ParameterizedTest
  @CsvSource({"0,3", "1,1", "50,300", "40000,5000", "4000,66000", "900000,3"})
  void givesTheStockOutputAndCounters(int count, int partitions) throws Exception {
    records = count;
    conf.setNumReduceTasks(partitions);
    conf.setInt("mapreduce.task.io.sort.mb", 40);
    StandInMap ours = ours();
    StandInMap stock = assertAsStock(ours);
    for (TaskCounter name :
        List.of(TaskCounter.MAP_OUTPUT_BYTES, TaskCounter.MAP_OUTPUT_MATERIALIZED_BYTES)) {
      assertEquals(stock.counter(name), ours.counter(name), name.toString());
    }
    assertEquals(count > 500_000, ours.counter(TaskCounter.SPILLED_RECORDS) > count);
  }

  @ParameterizedTest
  @CsvSource({"0,a=b", "9000,a=b", "9000," + OLD_COMBINER + "ringmerge.hadoop.CollectorTest$Sums"})
  void smallMapIsSortedWithoutTheEngine(int count, String setting) throws Exception {
    set(setting, "ringmerge.map.small=1m");
    records = count;
    StandInMap map = newMap(0);
    NativeCollector<Object, Object> collector =
        new NativeCollector<>(new SortSettings(map.context));
    assertAsStock(run(map, collector, step));
    assertNull(collector.sort);
  }

  @ParameterizedTest
  @ValueSource(strings = {"mapreduce.task.io.sort.mb=2048", "mapreduce.task.io.sort.mb=-1",
      "mapreduce.map.sort.spill.percent=0", "mapreduce.map.sort.spill.percent=80"})
  void bufferSettingThatHadoopRefusesIsRefused(String setting) throws Exception {
    set(setting);
    StandInMap map = newMap(0);
    IOException refusal =
        assertThrows(IOException.class, () -> new RingmergeCollector<>().init(map.context));
    assertTrue(refusal.getMessage().contains(setting.split("=")[0]), refusal.getMessage());
  }

  @Test
  void misspeltSettingIsNamed() {
    set("ringmerge.thread=4", "ringmerge.threads=4", "ringmerge.key.order.a.Key=raw");
    assertEquals("[ringmerge.thread]", TaskSettings.unknownNames(conf).toString());
  }

  @ParameterizedTest
  @ValueSource(strings = {"a=b", NEW_COMBINER + "org.apache.hadoop.mapreduce.Reducer"})
  void engineThatDoesNotStartCostsNoRecord(String setting) throws Exception {
    set(setting);
    records = 300_000;
    StandInMap map = newMap(0);
    SortSettings settings = new SortSettings(map.context);
    settings.scratchDirs[0] = "/dev/null";
    assertAsStock(run(map, new NativeCollector<>(settings), record -> {
      if (record == records - 1) {
        assertEquals(0, EngineThreads.count());
      }
    }));
  }

  @Test
  void takesEveryKindOfKey() throws Exception {
    List<Function<Random, Object>> kinds = List.of(
        random -> new Text("x".repeat(random.nextInt(300))),
        random -> new BytesWritable(("" + random.nextInt(5000)).getBytes(ISO_8859_1)),
        random -> new IntWritable(random.nextInt()),
        random -> new VLongWritable(random.nextLong() >> random.nextInt(64)),
        random -> new DoubleWritable(random.nextGaussian()),
        random -> NullWritable.get(),
        random -> {
          IntPair pair = new IntPair();
          pair.set(random.nextInt(99) - 50, random.nextInt());
          return pair;
        });
    for (Function<Random, Object> kind : kinds) {
      keys = kind;
      assertAsStock(ours());
    }
  }

  @ParameterizedTest
  @ValueSource(strings = {
      COMPARATOR + "ringmerge.hadoop.CollectorTest$Backwards",
      COMPARATOR + "ringmerge.hadoop.CollectorTest$Backwards;ringmerge.key.order=text",
      COMPARATOR + "org.apache.hadoop.mapred.lib.KeyFieldBasedComparator"
          + ";mapreduce.partition.keycomparator.options=-k1.5nr"})
  void sortsInTheJobsOrderBeyondItsMemory(String settings) throws Exception {
    set(settings.split(";"));
    records = 120_000;
    values = random -> new Text("v".repeat(random.nextInt(300)));
    StandInMap ours = ours();
    assertAsStock(ours);
    assertTrue(ours.counter(TaskCounter.SPILLED_RECORDS) > records);
  }

  @ParameterizedTest
  @CsvSource({"text,false", "txt,false", "java,true"})
  void mapIgnoresDeclaredNativeOrders(String order, boolean usesJava) throws Exception {
    set("ringmerge.key.order=" + order);
    assertEquals(usesJava, new SortSettings(newMap(0).context).comparator != null);
  }

  @Test
  void knownKeyThatSortsInAnotherWayIsLeftToItsComparator() throws Exception {
    keys = random -> {
      IntPair pair = new IntPair();
      pair.set(random.nextInt(), 0);
      return pair;
    };
    StandInMap map = newMap(0);
    SortSettings settings = new SortSettings(map.context);
    for (JobConf job : List.of(conf, map.context.getJobConf())) {
      job.setOutputKeyComparatorClass(Backwards.class);
    }
    assertAsStock(run(map, new NativeCollector<>(settings), step));
  }

  static final class Backwards extends WritableComparator {
    @Override
    public int compare(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
      return compareBytes(b, startB, lengthB, a, startA, lengthA);
    }
  }

  @ParameterizedTest
  @ValueSource(strings = {"Default", "Gzip", "Snappy", "Lz4", "BZip2"})
  void compressesAndEncrypts(String codec) throws Exception {
    set("mapreduce.map.output.compress=true", "mapreduce.job.encrypted-intermediate-data=true",
        "mapreduce.map.output.compress.codec=org.apache.hadoop.io.compress." + codec + "Codec");
    values = random -> new Text("v".repeat(random.nextInt(20_000) == 0 ? 2 << 20 : 9));
    withSpillKey(() -> assertAsStock(ours()));
  }

  private static void withSpillKey(PrivilegedExceptionAction<StandInMap> task) throws Exception {
    UserGroupInformation user = UserGroupInformation.createRemoteUser("owner");
    Credentials credentials = new Credentials();
    TokenCache.setEncryptedSpillKey(new byte[16], credentials);
    user.addCredentials(credentials);
    user.doAs(task);
  }

  @ParameterizedTest
  @ValueSource(strings = {"ringmerge.threads=8", JAVA_ORDER})
  void takesRecordsAndKeysOfAnySize(String setting) throws Exception {
    set(setting);
    records = 1500;
    int[] keySizes = {65_529, 65_530, 300_000};
    keys = random -> new Text(random.nextInt(99)
        + "k".repeat(random.nextInt(50) == 0 ? keySizes[random.nextInt(3)] - 2 : 1));
    values = random -> new BytesWritable(
        new byte[random.nextInt(100) > 0 ? 10 : (1 << 20) - 12 << random.nextInt(4)]);
    assertAsStock(ours());
  }

  @ParameterizedTest
  @CsvSource({
      "40000,1," + NEW_COMBINER + "org.apache.hadoop.examples.WordCount$IntSumReducer",
      "600000,2," + NEW_COMBINER + "org.apache.hadoop.examples.WordCount$IntSumReducer",
      "600000,2," + OLD_COMBINER + "ringmerge.hadoop.CollectorTest$Sums",
      "600000,2," + OLD_COMBINER + "ringmerge.hadoop.CollectorTest$Sums;" + JAVA_ORDER})
  void combinesWhereTheStockCollectorDoes(int count, int passes, String settings) throws Exception {
    set(settings.split(";"));
    records = count;
    StandInMap ours = ours();
    assertAsStock(ours);
    long combinedAgain = ours.counter(TaskCounter.COMBINE_INPUT_RECORDS) - count;
    assertEquals(passes == 2, combinedAgain > 0);
    assertEquals(combinedAgain + ours.records().size(),
        ours.counter(TaskCounter.COMBINE_OUTPUT_RECORDS));
  }

  static final class Sums extends MapReduceBase
      implements Reducer<Text, IntWritable, Text, IntWritable> {
    @Override
    public void reduce(Text key, Iterator<IntWritable> values,
        OutputCollector<Text, IntWritable> output, Reporter reporter) throws IOException {
      int sum = 0;
      while (values.hasNext()) {
        sum += values.next().get();
      }
      output.collect(key, new IntWritable(sum));
    }
  }

  @ParameterizedTest
  @ValueSource(strings = {"ringmerge.threads=2", JAVA_ORDER})
  void combinerThatShrinksNothingWorksBeyondTheMemory(String setting) throws Exception {
    set(setting, NEW_COMBINER + "org.apache.hadoop.mapreduce.Reducer",
        "mapreduce.task.io.sort.mb=20");
    records = 60_000;
    values = random -> new Text("v".repeat(random.nextInt(2000)));
    assertAsStock(ours());
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void scratchHasPlainTextOnlyWithoutEncryption(boolean encrypts) throws Exception {
    set("mapreduce.job.encrypted-intermediate-data=" + encrypts);
    values = random -> new Text("secret".repeat(100));
    step = record -> {
      if (record == records - 1) {
        List<String> scratch = OpenFiles.contentsUnder(dir);
        assertTrue(scratch.stream().anyMatch(file -> file.length() > 1 << 20));
        assertEquals(!encrypts, scratch.stream().anyMatch(file -> file.contains("secretsecret")));
      }
    };
    withSpillKey(this::ours);
  }

  @Test
  void spillsInHadoopsFormatOnFullDiskAndWhenItsTaskNeedsTheMemory() throws Exception {
    set("ringmerge.map.memory=64m");
    records = 50_000;
    values = random -> new Text("v".repeat(500));
    StandInMap map = newMap(0);
    SortSettings settings = new SortSettings(map.context) {
      @Override
      long freeDiskBytes() {
        return 50 << 20;
      }
    };
    NativeCollector<Object, Object> collector = new NativeCollector<>(settings);
    assertAsStock(run(map, collector, record -> {
      if (record == 45_000) {
        collector.sort.giveWay("a test says so");
        while (files(map).size() < 2) {
          Thread.sleep(10);
        }
      }
    }));
    assertEquals(16 << 20, settings.memoryBytes);
  }

  @Test
  void combinerThatThrowsFailsTheMapEvenIfItsMapperGoesOn() throws Exception {
    set(NEW_COMBINER + Throws.class.getName());
    StandInMap map = newMap(0);
    RingmergeCollector<Object, Object> collector = new RingmergeCollector<>();
    collector.init(map.context);
    assertThrows(IOException.class, () -> {
      while (true) {
        collector.collect(new Text("k"), new IntWritable(), 0);
      }
    });
    String message = assertThrows(IOException.class, collector::flush).getMessage();
    assertTrue(message.contains("this combiner fails") && message.contains("stock collector"));
    assertEquals(List.of(), files(map));
  }

  static final class Throws extends IntSumReducer {
    @Override
    protected void setup(Context context) throws IOException {
      throw new IOException("this combiner fails");
    }
  }

  @Test
  void recordThatIsRefusedLeavesTheOthersWhole() throws Exception {
    StandInMap map = newMap(0);
    RingmergeCollector<Object, Object> collector = new RingmergeCollector<>();
    assertAsStock(run(map, collector, record -> {
      if (record % 1000 == 0) {
        assertThrows(IOException.class, () -> collector.collect(new Text(), new Text(), 0));
        assertThrows(IOException.class, () -> collector.collect(new Text(), new IntWritable(), 3));
      }
    }));
  }

  @ParameterizedTest
  @CsvSource({
      "0,true,ringmerge.threads=1", "1,false,ringmerge.threads=1",
      "0,false,ringmerge.native.attempts=0", "0,false,ringmerge.map.memory=lots",
      "0,false,map.sort.class=org.apache.hadoop.util.HeapSort"})
  void delegatesWhatItCannotServe(int attempt, boolean isNative, String setting) throws Exception {
    set(setting);
    records = 80_000;
    assertAsStock(run(newMap(attempt), new RingmergeCollector<>(), record -> {
      if (record == records - 1) {
        assertEquals(isNative, EngineThreads.count() > 0);
      }
    }));
  }

  @Test
  void countsItsMapsOnlyWhereTheShuffleLeavesRoomForTheCounter() throws Exception {
    records = 1;
    assertFalse(hasCounter(ours()));
    set("mapreduce.job.reduce.shuffle.consumer.plugin.class=" + RingmergeShuffle.class.getName());
    assertTrue(hasCounter(ours()));
  }

  private static boolean hasCounter(StandInMap map) {
    return map.context.getReporter().getCounter("ringmerge", "NATIVE_MAPS").getValue() == 1;
  }
}
