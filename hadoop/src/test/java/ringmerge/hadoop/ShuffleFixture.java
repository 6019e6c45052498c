package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static ringmerge.hadoop.BatchIteratorTest.unread;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Random;
import java.util.function.Function;
import java.util.function.IntUnaryOperator;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.io.Writable;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.task.reduce.Shuffle;
import org.apache.hadoop.util.functional.ConsumerRaisingIOE;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import ringmerge.rig.JobDirectory;
import ringmerge.rig.MapOutputWriter;
import ringmerge.rig.StandInTask;

/** Map outputs that Hadoop writes, and the means to run a shuffle over them. */
@Timeout(120)
abstract class ShuffleFixture {
  static final int MAPS = 3;
  static final int RECORDS_OF_ONE_MAP = 300;
  static final Function<Random, Writable> WORDS = r -> new Text("w" + r.nextInt(500));

  @TempDir
  Path dir;
  JobDirectory job;
  JobConf conf;
  IntUnaryOperator padding = hash -> 0;

  /** Each value is a function of its key, so that the order among equal keys does not show. */
  void write(Function<Random, Writable> keys, String... settings) throws IOException {
    Random random = new Random(1);
    create(keys.apply(random).getClass(), MAPS, settings);
    for (int map = 0; map < MAPS; map++) {
      writeMap(map, writer -> {
        for (int i = 0; i < RECORDS_OF_ONE_MAP; i++) {
          Writable key = keys.apply(random);
          int hash = key.hashCode();
          writer.add(key, new Text(hash + " ".repeat(padding.applyAsInt(hash))));
        }
      });
    }
  }

  /** Describes a job whose values are Text. Settings are name=value. */
  void create(Class<?> keyClass, int maps, String... settings) throws IOException {
    job = JobDirectory.create(dir.resolve("job"), keyClass, Text.class, "none", maps);
    conf = job.conf();
    conf.set(TaskKind.REDUCE.memory, "256m");
    for (String setting : settings) {
      conf.set(setting.split("=")[0], setting.split("=")[1]);
    }
  }

  void writeMap(int map, ConsumerRaisingIOE<MapOutputWriter> records) throws IOException {
    MapOutputWriter writer = new MapOutputWriter(conf);
    records.accept(writer);
    writer.write(job.mapOutput(job.maps().get(map)));
  }

  StandInTask localTask() {
    StandInTask task = new StandInTask(job, conf, dir.resolve("scratch"));
    task.useLocalFiles();
    return task;
  }

  void assertAsStock(String counter) throws Exception {
    StandInTask theirs = localTask();
    List<String> expected = drain(new Shuffle<>(), theirs.context());
    assertEquals(MAPS * RECORDS_OF_ONE_MAP, expected.size());
    StandInTask task = localTask();
    assertEquals(expected, ours(task));
    assertEquals(1, task.counter("ringmerge", counter));
    assertEquals(theirs.counter(TaskCounter.REDUCE_SHUFFLE_BYTES),
        task.counter(TaskCounter.REDUCE_SHUFFLE_BYTES));
  }

  /** A thread's next shuffle stops the engine of its last, as a lack of memory would. */
  void stopEngine() throws Exception {
    RingmergeShuffle<Object, Object> other = new RingmergeShuffle<>();
    other.init(localTask().context());
    other.run();
    other.close();
  }

  static List<String> ours(StandInTask task) throws Exception {
    return drain(new RingmergeShuffle<>(), task.context());
  }

  static List<String> drain(ShuffleConsumerPlugin<Object, Object> shuffle,
      ShuffleConsumerPlugin.Context<Object, Object> context) throws Exception {
    shuffle.init(context);
    List<String> records = read(shuffle.run(), Integer.MAX_VALUE);
    shuffle.close();
    return records;
  }

  /** Up to {@code count} records, each as its key and value in hex. */
  static List<String> read(RawKeyValueIterator merged, int count) throws IOException {
    List<String> records = new ArrayList<>();
    while (records.size() < count && merged.next()) {
      records.add(HexFormat.of().formatHex(unread(merged.getKey())) + " "
          + HexFormat.of().formatHex(unread(merged.getValue())));
    }
    return records;
  }
}
