package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static ringmerge.hadoop.Jobs.MAPS;
import static ringmerge.hadoop.Jobs.REDUCES;
import static ringmerge.hadoop.Jobs.run;
import static ringmerge.hadoop.LoopbackCluster.COLLECTOR;
import static ringmerge.hadoop.LoopbackCluster.STOCK_SHUFFLE;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.NoSuchElementException;
import java.util.stream.Stream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.examples.terasort.TeraGen;
import org.apache.hadoop.examples.terasort.TeraSort;
import org.apache.hadoop.examples.terasort.TeraValidate;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapreduce.Cluster;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.JobCounter;
import org.apache.hadoop.mapreduce.JobStatus;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.OutputCommitter;
import org.apache.hadoop.mapreduce.Reducer;
import org.apache.hadoop.mapreduce.TaskAttemptContext;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.TaskType;
import org.apache.hadoop.mapreduce.lib.output.TextOutputFormat;
import org.apache.hadoop.util.Tool;
import org.apache.hadoop.util.ToolRunner;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import ringmerge.hadoop.Jobs.Result;

/** Real jobs on YARN, with the stock shuffle and with the plugin's jar. */
@Tag("cluster")
@Timeout(600)
class ClusterTest {
  private static final String[] SNAPPY = {
      "mapreduce.map.output.compress=true",
      "mapreduce.map.output.compress.codec=org.apache.hadoop.io.compress.SnappyCodec"};

  @TempDir
  static Path dir;
  private static LoopbackCluster cluster;
  private static Jobs jobs;
  private static Result stockWordCount;

  @BeforeAll
  static void start() throws IOException {
    cluster = new LoopbackCluster();
    jobs = new Jobs(dir);
  }

  @AfterAll
  static void stop() {
    if (cluster != null) {
      cluster.close();
    }
  }

  private static Result stockWordCount() throws Exception {
    if (stockWordCount == null) {
      stockWordCount = run(jobs.wordCount(cluster.stock(SNAPPY)));
    }
    return stockWordCount;
  }

  @Test
  void teraSortSpillsInsideDefaultContainerAndValidates() throws Exception {
    Path rows = jobs.newOutput();
    tool(local(), new TeraGen(), "1500000", rows);
    String[] shape = {
        "mapreduce.job.reduces=" + REDUCES,
        "mapreduce.input.fileinputformat.split.minsize=" + 150_000_000 / MAPS};
    Result stock = teraSort(cluster.stock(shape), rows);
    inEachPairing(shape, conf -> {
      Result ours = teraSort(conf, rows);
      ours.assertSame(stock);
      assertEquals(1_500_000, ours.count(TaskCounter.REDUCE_OUTPUT_RECORDS));
      assertEquals(ours.ours("NATIVE_TASKS") > 0, ours.ours("SCRATCH_BYTES_WRITTEN") > 0);

      Path verdict = jobs.newOutput();
      tool(local(), new TeraValidate(), ours.output, verdict);
      String lines = Files.readString(verdict.resolve("part-r-00000"));
      assertTrue(lines.matches("checksum\t\\p{XDigit}+\n"), lines);
      return ours;
    });
  }

  private interface Run {
    Result with(Configuration conf) throws Exception;
  }

  /** Runs a job with our shuffle, with our collector, and with both. */
  private static void inEachPairing(String[] settings, Run job) throws Exception {
    for (List<String> halves :
        List.of(List.<String>of(), List.of(COLLECTOR, STOCK_SHUFFLE), List.of(COLLECTOR))) {
      int mapsBefore = nativeMaps();
      String[] all = Stream.concat(Stream.of(settings), halves.stream()).toArray(String[]::new);
      job.with(cluster.plugin(all)).assertTasks(halves.contains(STOCK_SHUFFLE) ? 0 : REDUCES, 0);
      assertEquals(halves.contains(COLLECTOR) ? MAPS : 0, nativeMaps() - mapsBefore);
    }
  }

  private static int nativeMaps() throws IOException {
    return LoopbackCluster.logLines("to scratch; peak memory").size();
  }

  @Test
  void wordCountWithSnappy() throws Exception {
    Result stock = stockWordCount();
    inEachPairing(SNAPPY, conf -> {
      Result ours = run(jobs.wordCount(conf));
      ours.assertSame(stock);
      for (TaskCounter name : List.of(TaskCounter.MAP_OUTPUT_BYTES,
          TaskCounter.COMBINE_INPUT_RECORDS, TaskCounter.COMBINE_OUTPUT_RECORDS)) {
        assertEquals(stock.count(name), ours.count(name), name.toString());
      }
      return ours;
    });
  }

  @Test
  void oldApiWithCombiner() throws Exception {
    Result ours = run(jobs.oldApiTokenCount(cluster.plugin(COLLECTOR, "ringmerge.map.small=1m")));
    ours.assertTasks(REDUCES, 0).assertSame(run(jobs.oldApiTokenCount(cluster.stock())));
    assertTrue(ours.count(TaskCounter.COMBINE_INPUT_RECORDS) > 0);
  }

  @Test
  void secondarySortRunsInItsKnownOrderAndInJavas() throws Exception {
    Result stock = run(jobs.secondarySort(cluster.stock()));
    inEachPairing(new String[0], conf -> {
      Result ours = run(jobs.secondarySort(conf));
      ours.assertSame(stock);
      return ours;
    });
    run(jobs.secondarySort(cluster.plugin(COLLECTOR, "ringmerge.key.order=java")))
        .assertTasks(REDUCES, 0).assertSame(stock);
    assertEquals("raw",
        KeyOrder.of(new JobConf(jobs.secondarySort(local()).getConfiguration()), TaskKind.REDUCE)
            .name);
  }

  @Test
  void uberJobReadsItsMapsFiles() throws Exception {
    Job job = jobs.wordCount(cluster.plugin(COLLECTOR, "mapreduce.job.ubertask.enable=true"));
    job.setNumReduceTasks(1);
    Result ours = run(job).assertTasks(1, 0);
    assertEquals(1, ours.count(JobCounter.NUM_UBER_SUBREDUCES));
    Job stock = jobs.wordCount(local());
    stock.setNumReduceTasks(1);
    ours.assertSameOutput(run(stock));
  }

  @Test
  void uberJobGetsKeyOverTheEnginesLimitThrough() throws Exception {
    Job job = jobs.atTheLimits(cluster.plugin("mapreduce.job.ubertask.enable=true"));
    job.setNumReduceTasks(1);
    Result ours = run(job).assertTasks(0, 1);
    assertEquals(1, ours.count(JobCounter.NUM_UBER_SUBREDUCES));
    Job stock = jobs.atTheLimits(local());
    stock.setNumReduceTasks(1);
    ours.assertSameOutput(run(stock));
  }

  /** One reduce has the long key. The other runs natively, in the least that YARN grants. */
  @Test
  void jobAtTheLimitsFinishesInOneAttempt() throws Exception {
    Job job = jobs.atTheLimits(cluster.plugin(COLLECTOR, "mapreduce.reduce.java.opts=-Xmx256m"));
    run(job).assertTasks(1, 1).assertSame(run(jobs.atTheLimits(local())));
    assertTrue(history(job).contains("reduce; ringmerge delegated: map"));
  }

  /** The history server moves the file soon after the job has ended. */
  private static String history(Job job) throws Exception {
    Path staging = Path.of(URI.create(job.getConfiguration().get(MRJobConfig.MR_AM_STAGING_DIR))
        .getPath());
    while (true) {
      try (Stream<Path> files = Files.walk(staging.resolve("history"))) {
        Path file = files.filter(each -> each.toString().matches(".*" + job.getJobID() + ".*jhist"))
            .findAny().orElseThrow();
        return Files.readString(file, StandardCharsets.ISO_8859_1);
      } catch (NoSuchFileException | UncheckedIOException | NoSuchElementException notYet) {
        Thread.sleep(100);
      }
    }
  }

  @Test
  void mapperAndReducerThatNeedTheMemoryOutsideTheirHeapsGetIt() throws Exception {
    String flags = ".java.opts=-Xmx200m -XX:MaxDirectMemorySize=1g";
    Job job = jobs.wordCount(cluster.plugin(COLLECTOR, "mapreduce.reduce.memory.mb=1024",
        "mapreduce.map.memory.mb=1024", "mapreduce.map" + flags, "mapreduce.reduce" + flags));
    job.setMapperClass(Bulky.class);
    job.getConfiguration().unset(MRJobConfig.COMBINE_CLASS_ATTR);
    job.setReducerClass(UsesNativeMemory.class);
    job.setMapOutputValueClass(BytesWritable.class);
    job.setNumReduceTasks(1);
    Result ours = run(job).assertTasks(0, 1);
    assertEquals(MAPS * Bulky.RECORDS, ours.count(TaskCounter.REDUCE_INPUT_RECORDS));
    assertEquals(MAPS, LoopbackCluster.logLines("lowers its budget to 16 MiB").size());
  }

  /** Holds so many MiB outside the heap while the NodeManager looks several times. */
  private static void hold(List<ByteBuffer> held, int mib) throws InterruptedException {
    while (held.size() < mib) {
      held.add(ByteBuffer.allocateDirect(1 << 20));
      Thread.sleep(held.size() < mib ? 10 : 2000);
    }
  }

  /** Gives its own engine 200 MB to hold, and then needs that memory. */
  static final class Bulky extends Mapper<Object, Text, Text, BytesWritable> {
    static final int RECORDS = 20_000;

    @Override
    public void run(Context context) throws IOException, InterruptedException {
      BytesWritable value = new BytesWritable(new byte[10_000]);
      for (int record = 0; record < RECORDS; record++) {
        context.write(new Text("k" + record % 100), value);
      }
      hold(new ArrayList<>(), 720);
    }
  }

  static final class UsesNativeMemory extends Reducer<Text, BytesWritable, Text, IntWritable> {
    private final List<ByteBuffer> held = new ArrayList<>();

    @Override
    protected void reduce(Text key, Iterable<BytesWritable> values, Context context)
        throws InterruptedException {
      hold(held, 650);
      values.forEach(value -> context.progress());
    }
  }

  @Test
  void lostMapOutputIsReportedAndTheMapRerun() throws Exception {
    Job job = jobs.wordCount(cluster.plugin("mapreduce.job.reduce.slowstart.completedmaps=1",
        "mapreduce.map.maxattempts=2",
        "mapreduce.reduce.shuffle.retry-delay.max.ms=1000", "test.cluster=" + LoopbackCluster.DIR));
    job.setOutputFormatClass(LosesMapOutput.class);
    Result ours = run(job).assertTasks(REDUCES, 0);
    ours.assertSameOutput(stockWordCount());
    assertTrue(ours.count(TaskCounter.FAILED_SHUFFLE) > 0);
    assertTrue(ours.count(JobCounter.TOTAL_LAUNCHED_MAPS) > MAPS);
    assertEquals(MAPS * REDUCES, ours.count(TaskCounter.SHUFFLED_MAPS));
  }

  /** Deletes the first map's output as a reduce starts: after the maps, and before its fetch. */
  static final class LosesMapOutput<K, V> extends TextOutputFormat<K, V> {
    @Override
    public OutputCommitter getOutputCommitter(TaskAttemptContext task) throws IOException {
      if (task.getTaskAttemptID().getTaskType() == TaskType.REDUCE) {
        String job = task.getJobID().toString();
        String pattern = task.getConfiguration().get("test.cluster") + "/*/*/*/usercache/*/appcache"
            + "/*/output/" + job.replace("job", "attempt") + "_m_000000_0/file.out";
        var files = org.apache.hadoop.fs.FileSystem.getLocal(task.getConfiguration());
        for (var file : files.globStatus(new org.apache.hadoop.fs.Path(pattern))) {
          files.delete(file.getPath(), false);
        }
      }
      return super.getOutputCommitter(task);
    }
  }

  private static Configuration local() {
    Configuration conf = new Configuration();
    conf.set("mapreduce.framework.name", "local");
    conf.set("hadoop.tmp.dir", dir.resolve("local").toString());
    return conf;
  }

  private static void tool(Configuration conf, Tool tool, Object... args) throws Exception {
    String[] words = Stream.of(args).map(Object::toString).toArray(String[]::new);
    assertEquals(0, ToolRunner.run(conf, tool, words));
  }

  /** TeraSort keeps its Job to itself, so the counters are those of the cluster's latest. */
  private static Result teraSort(Configuration conf, Path rows) throws Exception {
    Path output = jobs.newOutput();
    tool(conf, new TeraSort(), rows, output);
    Cluster client = new Cluster(conf);
    JobStatus latest = List.of(client.getAllJobStatuses()).stream()
        .max(Comparator.comparing(JobStatus::getJobID)).orElseThrow();
    return new Result(output, client.getJob(latest.getJobID()).getCounters());
  }
}
