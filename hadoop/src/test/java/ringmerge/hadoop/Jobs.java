package ringmerge.hadoop;

import static java.util.stream.Collectors.toList;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.function.Function;
import java.util.stream.Stream;
import org.apache.commons.io.FileUtils;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.examples.SecondarySort;
import org.apache.hadoop.examples.WordCount;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.lib.LongSumReducer;
import org.apache.hadoop.mapred.lib.TokenCountMapper;
import org.apache.hadoop.mapreduce.CounterGroup;
import org.apache.hadoop.mapreduce.Counters;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Reducer;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.lib.input.FileInputFormat;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;

/**
 * Hadoop's example jobs over small inputs, and what it means for two runs to agree. {@link
 * ReleaseTest} uses this, so it keeps to Java 8.
 */
final class Jobs {
  static final int MAPS = 2;
  static final int REDUCES = 2;

  private static final List<TaskCounter> INDEPENDENT_OF_SPILLS = Arrays.asList(
      TaskCounter.SHUFFLED_MAPS, TaskCounter.REDUCE_SHUFFLE_BYTES, TaskCounter.FAILED_SHUFFLE,
      TaskCounter.MERGED_MAP_OUTPUTS, TaskCounter.REDUCE_INPUT_GROUPS,
      TaskCounter.REDUCE_INPUT_RECORDS, TaskCounter.REDUCE_OUTPUT_RECORDS);

  /** A job that has succeeded. */
  static final class Result {
    final Path output;
    private final Counters counters;

    Result(Path output, Counters counters) {
      this.output = output;
      this.counters = counters;
    }

    long count(Enum<?> name) {
      return counters.findCounter(name).getValue();
    }

    /** Looking up a counter that the job lacks would add it, and the job may be at its limit. */
    long ours(String name) {
      for (CounterGroup group : counters) {
        if (group.getName().equals("ringmerge") && group.findCounter(name, false) != null) {
          return group.findCounter(name).getValue();
        }
      }
      return 0;
    }

    Result assertTasks(int nativeTasks, int delegatedTasks) {
      assertEquals(nativeTasks, ours("NATIVE_TASKS"), "native tasks");
      assertEquals(delegatedTasks, ours("DELEGATED_TASKS"), "delegated tasks");
      return this;
    }

    void assertSameOutput(Result stock) throws IOException {
      assertFalse(stock.parts().isEmpty());
      assertEquals(stock.parts(), parts());
      for (Path part : parts()) {
        assertTrue(FileUtils.contentEquals(
            stock.output.resolve(part).toFile(), output.resolve(part).toFile()), part.toString());
      }
    }

    void assertSame(Result stock) throws IOException {
      stock.assertTasks(0, 0);
      assertSameOutput(stock);
      assertTrue(count(TaskCounter.REDUCE_OUTPUT_RECORDS) > 0);
      for (TaskCounter name : INDEPENDENT_OF_SPILLS) {
        assertEquals(stock.count(name), count(name), name.toString());
      }
    }

    private List<Path> parts() throws IOException {
      try (Stream<Path> files = Files.list(output)) {
        return files.map(Path::getFileName)
            .filter(name -> name.toString().startsWith("part-")).sorted().collect(toList());
      }
    }
  }

  private final Path dir;
  private final Path words;
  private final Path pairs;
  private int outputs;

  Jobs(Path dir) throws IOException {
    this.dir = dir;
    words = input("words", random -> "wörd" + random.nextInt(1 + random.nextInt(5000)) + " the");
    pairs = input("pairs", random -> random.nextInt(200) - 100 + " " + random.nextInt());
  }

  private Path input(String name, Function<Random, String> line) throws IOException {
    Path input = Files.createDirectories(dir.resolve(name));
    Random random = new Random(1);
    for (int map = 0; map < MAPS; map++) {
      List<String> lines =
          Stream.generate(() -> line.apply(random)).limit(20_000).collect(toList());
      Files.write(input.resolve(map + ".txt"), lines);
    }
    return input;
  }

  Path newOutput() {
    return dir.resolve("output" + outputs++);
  }

  Job wordCount(Configuration conf) throws IOException {
    Job job = over(words, conf);
    job.setMapperClass(WordCount.TokenizerMapper.class);
    job.setCombinerClass(WordCount.IntSumReducer.class);
    job.setReducerClass(WordCount.IntSumReducer.class);
    job.setOutputValueClass(IntWritable.class);
    return job;
  }

  /** A word count with a word of 70,000 bytes, and as many counters as Hadoop allows. */
  Job atTheLimits(Configuration conf) throws IOException {
    Job job = wordCount(conf);
    job.setMapperClass(AtTheLimits.class);
    job.setCombinerClass(Reducer.class);
    return job;
  }

  static final class AtTheLimits extends WordCount.TokenizerMapper {
    @Override
    protected void cleanup(Context context) throws IOException, InterruptedException {
      context.write(new Text(String.join("", Collections.nCopies(35_000, "ÿ"))), new IntWritable());
      // The input, the output and the stock shuffle have the other 8 of 120.
      for (int counter = 0; counter < 112; counter++) {
        context.getCounter("own", "c" + counter).increment(1);
      }
    }
  }

  Job oldApiTokenCount(Configuration base) throws IOException {
    JobConf conf = new JobConf(base);
    conf.setMapperClass(TokenCountMapper.class);
    conf.setCombinerClass(LongSumReducer.class);
    conf.setReducerClass(LongSumReducer.class);
    conf.setOutputValueClass(LongWritable.class);
    conf.setNumMapTasks(MAPS);
    return over(words, conf);
  }

  Job secondarySort(Configuration conf) throws IOException {
    Job job = over(pairs, conf);
    job.setMapperClass(SecondarySort.MapClass.class);
    job.setReducerClass(SecondarySort.Reduce.class);
    job.setPartitionerClass(SecondarySort.FirstPartitioner.class);
    job.setGroupingComparatorClass(SecondarySort.FirstGroupingComparator.class);
    job.setMapOutputKeyClass(SecondarySort.IntPair.class);
    job.setOutputValueClass(IntWritable.class);
    return job;
  }

  private Job over(Path input, Configuration conf) throws IOException {
    Job job = Job.getInstance(conf);
    job.setOutputKeyClass(Text.class);
    job.setNumReduceTasks(REDUCES);
    FileInputFormat.setInputPaths(job, new org.apache.hadoop.fs.Path(input.toUri()));
    FileOutputFormat.setOutputPath(job, new org.apache.hadoop.fs.Path(newOutput().toUri()));
    return job;
  }

  static Result run(Job job) throws Exception {
    assertTrue(job.waitForCompletion(true), () -> job.getJobID() + " failed: see its logs");
    return new Result(Paths.get(FileOutputFormat.getOutputPath(job).toUri()), job.getCounters());
  }
}
