package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.stream.Stream;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin;
import org.apache.hadoop.mapred.TaskStatus;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.task.reduce.Shuffle;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import ringmerge.rig.LoopbackShuffleHandler;
import ringmerge.rig.StandInTask;

/** What the reducer gets when the engine fails, before its first record or after it. */
class FailoverTest extends ShuffleFixture {
  private static final int MANY_MAPS = 7;
  private static final int RECORDS = 6000;

  /** Orders Text keys by their bytes, where "raw" puts the shorter first. */
  static final class OwnComparator extends Text.Comparator {}

  @Test
  void keyOverTheEnginesLimitGetsThrough() throws Exception {
    write(r -> new Text("k".repeat(r.nextInt(100) == 0 ? 300_000 : 1) + r.nextInt()));
    assertAsStock("DELEGATED_TASKS");
    EngineThreads.awaitNone();
  }

  /** The maps share three keys, so the engine stops inside a group that all of them add to. */
  @ParameterizedTest
  @ValueSource(strings = {"false", "true"})
  void valueOverTheEnginesLimitIsResumedAtTheVeryRecord(String compress) throws Exception {
    create(Text.class, MANY_MAPS, "ringmerge.memory=32m", "mapreduce.task.io.sort.factor=2",
        "mapreduce.map.output.compress=" + compress,
        "mapreduce.map.output.compress.codec=org.apache.hadoop.io.compress.Lz4Codec");
    writeTies(" ".repeat(5 << 20));
    StandInTask theirs = localTask();
    List<String> expected = drain(new Shuffle<>(), theirs.context());
    StandInTask task = localTask();
    List<String> records = ours(task);

    assertTrue(expected.stream().sorted().toList().equals(records.stream().sorted().toList()));
    assertEquals(keys(expected), keys(records));
    assertEquals(0, task.counter("ringmerge", "NATIVE_TASKS"));
    assertEquals(1, task.counter("ringmerge", "DELEGATED_TASKS"));
    for (TaskCounter name : List.of(TaskCounter.SHUFFLED_MAPS, TaskCounter.MERGED_MAP_OUTPUTS,
        TaskCounter.REDUCE_SHUFFLE_BYTES, TaskCounter.FAILED_SHUFFLE)) {
      assertEquals(theirs.counter(name), task.counter(name), name.toString());
    }
  }

  @ParameterizedTest
  @ValueSource(ints = {0, 1, 10_000, 20_000})
  void engineThatStopsAnywhereChangesNoRecord(int given) throws Exception {
    create(Text.class, MANY_MAPS, "mapreduce.task.io.sort.factor=3");
    writeTies("");
    List<String> expected = ours(localTask());
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 2)) {
      StandInTask task = new StandInTask(job, conf, dir.resolve("scratch"));
      task.announceAll(server.hosts());
      ShuffleConsumerPlugin.Context<Object, Object> context = task.context();
      RingmergeShuffle<Object, Object> shuffle = new RingmergeShuffle<>();
      shuffle.init(context);
      RawKeyValueIterator merged = shuffle.run();
      context.getStatus().setPhase(TaskStatus.Phase.REDUCE);
      List<String> records = read(merged, given);
      stopEngine();
      records.addAll(read(merged, Integer.MAX_VALUE));
      shuffle.close();

      assertEquals(keys(expected), keys(records));
      assertTrue(expected.stream().sorted().toList().equals(records.stream().sorted().toList()));
      assertEquals(1, task.counter("ringmerge", "DELEGATED_TASKS"));
      assertEquals(TaskStatus.Phase.REDUCE, context.getStatus().getPhase());
    }
    try (Stream<Path> files = Files.walk(dir)) {
      assertEquals(List.of(), files.filter(file -> file.toString().contains("resumed.")).toList());
    }
  }

  @Test
  void mapThatChangedBeforeTheResumeFailsTheAttemptEvenIfTheReducerGoesOn() throws Exception {
    create(Text.class, MANY_MAPS);
    writeTies("");
    RingmergeShuffle<Object, Object> shuffle = new RingmergeShuffle<>();
    shuffle.init(localTask().context());
    RawKeyValueIterator merged = shuffle.run();
    read(merged, 1);
    stopEngine();
    writeMap(0, writer -> writer.add(new Text("k0"), new Text("other")));
    assertFails(() -> read(merged, Integer.MAX_VALUE), "the refetched records differ");
    assertThrows(IOException.class, merged::next);
    assertThrows(UncheckedIOException.class, shuffle::close);
  }

  @Test
  void wrongOrderThatOneMapBreaksIsDelegated() throws Exception {
    write(r -> new IntWritable(r.nextInt()), "ringmerge.key.order=raw");
    assertAsStock("DELEGATED_TASKS");
  }

  @Test
  void wrongOrderThatShowsInTheFirstBatchIsDelegated() throws Exception {
    writeKeysOfOneLengthInEachMap(RECORDS_OF_ONE_MAP);
    assertAsStock("DELEGATED_TASKS");
  }

  @Test
  void wrongOrderThatShowsLateFailsTheAttempt() throws Exception {
    writeKeysOfOneLengthInEachMap(30_000);
    assertFails(() -> ours(localTask()), "ringmerge.key.order", "OwnComparator", "next attempt");
    EngineThreads.awaitNone();
  }

  @Test
  void wrongOrderFailsTheAttemptOfReducerThatStopsEarly() throws Exception {
    writeKeysOfOneLengthInEachMap(30_000);
    RingmergeShuffle<Object, Object> shuffle = new RingmergeShuffle<>();
    shuffle.init(localTask().context());
    assertEquals(10, read(shuffle.run(), 10).size());
    assertThrows(UncheckedIOException.class, shuffle::close);
  }

  @Test
  void mapThatBreaksTheJobsOwnOrderFailsTheFirstAttemptOnly() throws Exception {
    write(r -> new LongWritable(r.nextLong()), "mapreduce.job.output.key.comparator.class="
        + LongWritable.DecreasingComparator.class.getName());
    conf.unset("mapreduce.job.output.key.comparator.class");
    assertFails(() -> ours(localTask()), "is not sorted", "combiner", "next attempt", "delegated");
    StandInTask next = localTask();
    next.setAttempt(1);
    assertEquals(MAPS * RECORDS_OF_ONE_MAP, ours(next).size());
  }

  /** Every value differs. One in the middle of the merged stream ends with {@code tail}. */
  private void writeTies(String tail) throws IOException {
    for (int i = 0; i < MANY_MAPS; i++) {
      int map = i;
      writeMap(map, writer -> {
        for (int record = 0; record < RECORDS; record++) {
          writer.add(new Text("k" + record % 3),
              new Text(map + "/" + record + (map == 4 && record == 1000 ? tail : "")));
        }
      });
    }
  }

  /** Each map alone is sorted by the declared order as well as by the job's. */
  private void writeKeysOfOneLengthInEachMap(int records) throws IOException {
    create(Text.class, MAPS, "ringmerge.key.order=raw",
        "mapreduce.job.output.key.comparator.class=" + OwnComparator.class.getName());
    for (int map = 0; map < MAPS; map++) {
      String format = "%08d" + "-".repeat(map);
      writeMap(map, writer -> {
        for (int record = 0; record < records; record++) {
          writer.add(new Text(format.formatted(record)), new Text());
        }
      });
    }
  }

  private static List<String> keys(List<String> records) {
    return records.stream().map(record -> record.substring(0, record.indexOf(' '))).toList();
  }

  private static void assertFails(Executable shuffle, String... words) {
    String message = assertThrows(IOException.class, shuffle).getMessage();
    assertTrue(Stream.of(words).allMatch(message::contains), message);
  }
}
