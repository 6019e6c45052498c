package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Random;
import org.apache.hadoop.io.DoubleWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.io.WritableComparator;
import org.apache.hadoop.mapred.MapReduceBase;
import org.apache.hadoop.mapred.OutputCollector;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.Reducer;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.task.reduce.Shuffle;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import ringmerge.rig.StandInTask;

/** The job's own comparator and combiner, in the final merge and in the merges before it. */
class JobCodeTest extends ShuffleFixture {
  private static final String COMPARATOR = "mapreduce.job.output.key.comparator.class=";
  private static final String COMBINER = "mapred.combiner.class=";
  private static final int MANY_MAPS = 200;
  private static final int RECORDS = 1000;

  private static Thread taskThread;
  private static long callsLeft;

  /** Descending, blind to case, and with state that all instances share. */
  static class Caseless extends WritableComparator {
    private static final Text SCRATCH = new Text();

    @Override
    public int compare(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
      assertSame(taskThread, Thread.currentThread());
      if (--callsLeft == 0) {
        throw new IllegalStateException("this comparator fails once");
      }
      SCRATCH.set(a, startA + 1, lengthA - 1);
      String first = SCRATCH.toString();
      SCRATCH.set(b, startB + 1, lengthB - 1);
      return SCRATCH.toString().compareToIgnoreCase(first);
    }
  }

  static final class NeverZero extends Caseless {
    @Override
    public int compare(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
      return super.compare(a, startA, lengthA, b, startB, lengthB) < 0 ? -1 : 1;
    }
  }

  /** Calls NaN equal to every number. */
  static final class Operators extends WritableComparator {
    @Override
    public int compare(byte[] a, int startA, int lengthA, byte[] b, int startB, int lengthB) {
      double first = readDouble(a, startA);
      double second = readDouble(b, startB);
      return first < second ? -1 : first > second ? 1 : 0;
    }
  }

  /** Values are numbers that are padded with spaces. */
  static class Sums extends MapReduceBase implements Reducer<Text, Text, Text, Text> {
    @Override
    public void reduce(Text key, Iterator<Text> values, OutputCollector<Text, Text> out,
        Reporter reporter) throws IOException {
      assertSame(taskThread, Thread.currentThread());
      long sum = 0;
      while (values.hasNext()) {
        sum += Long.parseLong(values.next().toString().trim());
      }
      out.collect(key, new Text(sum + ""));
    }
  }

  static final class ChangesKeys extends Sums {
    @Override
    public void reduce(Text key, Iterator<Text> values, OutputCollector<Text, Text> out,
        Reporter reporter) throws IOException {
      super.reduce(new Text(key.toString().replace('7', '1')), values, out, reporter);
    }
  }

  static final class Throws extends Sums {
    @Override
    public void close() throws IOException {
      throw new IOException("this combiner always fails");
    }
  }

  @BeforeEach
  void reset() {
    taskThread = Thread.currentThread();
    callsLeft = Long.MAX_VALUE;
  }

  @ParameterizedTest
  @ValueSource(classes = {Caseless.class, NeverZero.class})
  void comparatorDecidesInEveryMergeAndTiesComeInMapOrder(Class<?> comparator) throws Exception {
    writeManyMaps(COMPARATOR + Caseless.class.getName());
    conf.set("mapreduce.job.output.key.comparator.class", comparator.getName());
    StandInTask task = localTask();
    List<String[]> records = ours(task).stream().map(JobCodeTest::decode).toList();
    assertEquals(1, task.counter("ringmerge", "NATIVE_TASKS"));
    assertTrue(task.counter("ringmerge", "SCRATCH_BYTES_WRITTEN") > 0);
    assertEquals(MANY_MAPS * RECORDS, records.size());
    for (int i = 1; i < records.size(); i++) {
      int order = records.get(i)[0].compareToIgnoreCase(records.get(i - 1)[0]);
      assertTrue(order < 0 || order == 0
          && Long.parseLong(records.get(i - 1)[1]) <= Long.parseLong(records.get(i)[1]));
    }
  }

  @ParameterizedTest
  @ValueSource(longs = {1, 1000, 1_200_000})
  void comparatorThatFailsOnlyUnderTheEngineCostsNoRecord(long call) throws Exception {
    writeManyMaps(COMPARATOR + Caseless.class.getName(), "ringmerge.memory=256m");
    List<String> expected = ours(localTask()).stream().sorted().toList();
    callsLeft = call;
    StandInTask task = localTask();
    assertTrue(expected.equals(ours(task).stream().sorted().toList()));
    assertEquals(1, task.counter("ringmerge", "DELEGATED_AFTER_START"));
    EngineThreads.awaitNone();
  }

  @Test
  void comparatorThatIsNotTransitiveIsDelegated() throws Exception {
    write(r -> new DoubleWritable(r.nextInt(50) == 0 ? Double.NaN : r.nextInt(1000)),
        COMPARATOR + Operators.class.getName());
    StandInTask task = localTask();
    assertEquals(MAPS * RECORDS_OF_ONE_MAP, ours(task).size());
    assertEquals(1, task.counter("ringmerge", "DELEGATED_TASKS"));
  }

  @Test
  void streamingJobWhoseCombinerHasReorderedItsKeysIsDelegated() throws Exception {
    write(WORDS, COMPARATOR + Caseless.class.getName(), "stream.reduce.streamprocessor=awk");
    conf.unset("mapreduce.job.output.key.comparator.class");
    StandInTask task = localTask();
    assertEquals(MAPS * RECORDS_OF_ONE_MAP, ours(task).size());
    assertEquals(1, task.counter("ringmerge", "DELEGATED_TASKS"));
  }

  @Test
  void valuesLargerThanOneBatchCrossUnderTheJobsComparator() throws Exception {
    padding = hash -> hash % 50 == 0 ? 3 * BatchIterator.BATCH_BYTES : 0;
    write(WORDS, COMPARATOR + Caseless.class.getName());
    assertAsStock("NATIVE_TASKS");
  }

  @ParameterizedTest
  @ValueSource(strings = {"ringmerge.key.order=text", "ringmerge.key.order=java"})
  void combinerShrinksSpills(String order) throws Exception {
    writeManyMaps(order);
    StandInTask plain = localTask();
    Map<String, Long> expected = sums(ours(plain));
    conf.setCombinerClass(Sums.class);
    StandInTask task = localTask();
    assertEquals(expected, sums(ours(task)));
    assertEquals(1, task.counter("ringmerge", "NATIVE_TASKS"));
    assertTrue(task.counter(TaskCounter.COMBINE_INPUT_RECORDS)
        > 5 * task.counter(TaskCounter.COMBINE_OUTPUT_RECORDS));
    assertTrue(plain.counter("ringmerge", "SCRATCH_BYTES_WRITTEN")
        > 5 * task.counter("ringmerge", "SCRATCH_BYTES_WRITTEN"));
  }

  @ParameterizedTest
  @ValueSource(classes = {ChangesKeys.class, Throws.class})
  void combinerThatTheStockShuffleNeverNeededHarmsNothing(Class<?> combiner) throws Exception {
    writeManyMaps(COMBINER + combiner.getName());
    StandInTask task = localTask();
    assertEquals(sums(drain(new Shuffle<>(), localTask().context())), sums(ours(task)));
    assertEquals(combiner == Throws.class ? 0 : 1, task.counter("ringmerge", "NATIVE_TASKS"));
  }

  @ParameterizedTest
  @ValueSource(ints = {1, 5000})
  void engineThatStopsAfterCombiningIsResumedAfterWholeGroup(int given) throws Exception {
    writeManyMaps(COMBINER + Sums.class.getName());
    final Map<String, Long> expected = sums(ours(localTask()));
    StandInTask task = localTask();
    RingmergeShuffle<Object, Object> shuffle = new RingmergeShuffle<>();
    shuffle.init(task.context());
    RawKeyValueIterator merged = shuffle.run();
    List<String> records = read(merged, given);
    stopEngine();
    records.addAll(read(merged, Integer.MAX_VALUE));
    shuffle.close();
    assertEquals(expected, sums(records));
    assertTrue(task.counter(TaskCounter.COMBINE_INPUT_RECORDS) > 0);
    assertEquals(1, task.counter("ringmerge", "DELEGATED_TASKS"));
  }

  @Test
  void orderOfOneClassIsNotTakenForJobWithAnotherComparator() throws Exception {
    String ofText = KeyOrder.DECLARED + "." + Text.class.getName();
    write(WORDS, ofText + "=raw");
    assertEquals(ofText, KeyOrder.of(conf, TaskKind.REDUCE).declaredBy);
    conf.setOutputKeyComparatorClass(Caseless.class);
    assertEquals("java", KeyOrder.of(conf, TaskKind.REDUCE).name);
    conf.set(KeyOrder.DECLARED + "." + Caseless.class.getName(), "text");
    assertEquals("text", KeyOrder.of(conf, TaskKind.REDUCE).name);
  }

  @Test
  void sampleFindsOrderThatDiffersLateInTheStream() throws Exception {
    OrderCheck check = new OrderCheck(new Text.Comparator(), true);
    for (int key = 0; key < 100_000; key++) {
      check.accept(new byte[] {1, 5}, 0, 2);
    }
    assertThrows(Engine.UnsortedException.class, () -> {
      for (int key = 0; key < 5000; key++) {
        check.accept(new byte[] {1, (byte) (5 + key % 2)}, 0, 2);
      }
    });
  }

  /** 24 MB for an engine of 16 MiB. Each value is its map's number. */
  private void writeManyMaps(String... settings) throws IOException {
    create(Text.class, MANY_MAPS, settings);
    if (!String.join(" ", settings).contains(TaskKind.REDUCE.memory)) {
      conf.set(TaskKind.REDUCE.memory, "16m");
    }
    Random random = new Random(1);
    for (int map = 0; map < MANY_MAPS; map++) {
      Text value = new Text("%-110d".formatted(map));
      writeMap(map, writer -> {
        for (int record = 0; record < RECORDS; record++) {
          writer.add(new Text((random.nextBoolean() ? "k" : "K") + random.nextInt(900)), value);
        }
      });
    }
  }

  private static String[] decode(String record) {
    String[] fields = record.split(" ");
    for (int i = 0; i < fields.length; i++) {
      fields[i] = new String(HexFormat.of().parseHex(fields[i].substring(2))).trim();
    }
    return fields;
  }

  private static Map<String, Long> sums(List<String> records) {
    Map<String, Long> sums = new HashMap<>();
    records.stream().map(JobCodeTest::decode)
        .forEach(record -> sums.merge(record[0], Long.parseLong(record[1]), Long::sum));
    return sums;
  }
}
