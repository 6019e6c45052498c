package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import java.util.List;
import java.util.Random;
import java.util.function.Function;
import java.util.stream.Stream;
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
import org.apache.hadoop.io.Writable;
import org.apache.hadoop.io.compress.DefaultCodec;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapreduce.task.reduce.Shuffle;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;
import org.junit.jupiter.params.provider.ValueSource;
import ringmerge.rig.JobDirectory;
import ringmerge.rig.StandInTask;

/** The plugin and its engine beside Hadoop's Shuffle, on map outputs that Hadoop wrote. */
class ShuffleTest extends ShuffleFixture {
  /** A codec that the engine cannot know. */
  static final class OwnCodec extends DefaultCodec {}

  static Stream<Function<Random, Writable>> builtInKeys() {
    double[] doubles = {Double.NaN, -0.0, 0.0, -1.5, 2, Double.NEGATIVE_INFINITY};
    return Stream.of(WORDS,
        r -> new BytesWritable(HexFormat.of().parseHex("ff00".repeat(r.nextInt(99)))),
        r -> new BooleanWritable(r.nextBoolean()),
        r -> new ByteWritable((byte) r.nextInt()),
        r -> new ShortWritable((short) r.nextInt()),
        r -> new IntWritable(r.nextInt()),
        r -> new LongWritable(r.nextLong()),
        r -> new VIntWritable(r.nextInt() >> r.nextInt(32)),
        r -> new VLongWritable(r.nextLong() >> r.nextInt(64)),
        r -> new FloatWritable((float) doubles[r.nextInt(doubles.length)]),
        r -> new DoubleWritable(doubles[r.nextInt(doubles.length)]),
        r -> NullWritable.get());
  }

  @ParameterizedTest
  @MethodSource("builtInKeys")
  void builtInKeysRunNatively(Function<Random, Writable> keys) throws Exception {
    write(keys);
    assertAsStock("NATIVE_TASKS");
  }

  @Test
  void decreasingLongsRunNatively() throws Exception {
    write(r -> new LongWritable(r.nextLong()), "mapreduce.job.output.key.comparator.class="
        + LongWritable.DecreasingComparator.class.getName());
    assertAsStock("NATIVE_TASKS");
  }

  @Test
  void keyFieldsRunNatively() throws Exception {
    write(r -> new Text(r.nextInt(9) + ";" + r.nextInt(1, 999)),
        "mapreduce.job.output.key.comparator.class="
            + "org.apache.hadoop.mapred.lib.KeyFieldBasedComparator",
        "mapreduce.partition.keycomparator.options=-k2,2nr -k1,1",
        "mapreduce.map.output.key.field.separator=;");
    assertAsStock("NATIVE_TASKS");
  }

  @ParameterizedTest
  @ValueSource(strings = {"Default", "Deflate", "Gzip", "BZip2", "Snappy", "Lz4"})
  void codecsRunNatively(String codec) throws Exception {
    write(WORDS, "mapreduce.map.output.compress=true",
        "mapreduce.map.output.compress.codec=org.apache.hadoop.io.compress." + codec + "Codec");
    assertAsStock("NATIVE_TASKS");
  }

  @Test
  void valuesLargerThanOneBatchCross() throws Exception {
    padding = hash -> hash % 50 == 0 ? 3 * BatchIterator.BATCH_BYTES : 0;
    write(WORDS);
    assertAsStock("NATIVE_TASKS");
  }

  @ParameterizedTest
  @ValueSource(strings = {
      "mapreduce.map.output.compress.codec=ringmerge.hadoop.ShuffleTest$OwnCodec",
      "ringmerge.key.order=texxt", "ringmerge.memory=8m", "ringmerge.memory=plenty",
      "ringmerge.threads=-1", "ringmerge.native.attempts=0"})
  void whatCannotBeServedIsDelegated(String setting) throws Exception {
    write(WORDS, "mapreduce.map.output.compress=true", setting);
    assertAsStock("DELEGATED_TASKS");
  }

  @Test
  void attemptsCountFromTheMastersRestart() throws Exception {
    write(WORDS);
    StandInTask task = localTask();
    task.setAttempt(1000);
    assertEquals(MAPS, new EngineSettings(task.context()).maps);
    task.setAttempt(1001);
    assertThrows(DelegateException.class, () -> new EngineSettings(task.context()));
  }

  @ParameterizedTest
  @ValueSource(strings = {"ringmerge.key.order=texxt", "ringmerge.memory=8m",
      "ringmerge.memory=plenty", "ringmerge.threads=0", "ringmerge.threads=few",
      "ringmerge.threads=5000", "ringmerge.native.attempts=all"})
  void wrongSettingIsNamed(String setting) throws Exception {
    write(WORDS, setting);
    String reason = assertThrows(DelegateException.class,
        () -> Engine.start(new EngineSettings(localTask().context()))).getMessage();
    assertTrue(reason.startsWith(setting.split("=")[0] + " is "), reason);
  }

  @Test
  void linkageErrorDelegates() throws Exception {
    write(WORDS);
    conf = new JobConf(conf) {
      @Override
      public long getLongBytes(String name, long unset) {
        throw new NoSuchMethodError("as in another release");
      }
    };
    assertAsStock("DELEGATED_TASKS");
  }

  @ParameterizedTest
  @ValueSource(strings = {"ringmerge.native.attempts=1", "ringmerge.native.attempts=0"})
  void takesNoMoreCountersOrGroupsThanTheStockShuffle(String setting) throws Exception {
    write(WORDS, setting);
    StandInTask theirs = localTask();
    drain(new Shuffle<>(), theirs.context());
    StandInTask task = localTask();
    ours(task);
    assertTrue(task.counters().countCounters() <= theirs.counters().countCounters());
    assertEquals(theirs.counters().getGroupNames().size(), task.counters().getGroupNames().size());
  }

  @Test
  void damagedOutputFailsTheTask() throws Exception {
    write(WORDS);
    Path file = job.mapOutput(job.maps().get(1));
    byte[] bytes = Files.readAllBytes(file);
    bytes[bytes.length / 2] ^= 1;
    Files.write(file, bytes);
    IOException e = assertThrows(IOException.class, () -> ours(localTask()));
    assertTrue(e.getMessage().contains("checksum"), e.getMessage());
    EngineThreads.awaitNone();
  }

  @Test
  void jobWithoutMapsGivesNoRecords() throws Exception {
    job = JobDirectory.create(dir.resolve("job"), Text.class, IntWritable.class, "none", 0);
    conf = job.conf();
    conf.set(TaskKind.REDUCE.memory, "16m");
    StandInTask task = new StandInTask(job, conf, dir);
    assertEquals(List.of(), ours(task));
    assertEquals(1, task.counter("ringmerge", "NATIVE_TASKS"));
  }

  @Test
  void killedTaskFreesItsEngine() throws Exception {
    write(WORDS);
    RingmergeShuffle<Object, Object> shuffle = new RingmergeShuffle<>();
    shuffle.init(new StandInTask(job, conf, dir).context());
    Thread.currentThread().interrupt();
    assertThrows(InterruptedException.class, shuffle::run);
    EngineThreads.awaitNone();
  }
}
