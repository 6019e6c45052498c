package ringmerge.rig;

import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedWriter;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.DigestOutputStream;
import java.security.MessageDigest;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.stream.Stream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.examples.WordCount;
import org.apache.hadoop.examples.terasort.TeraGen;
import org.apache.hadoop.examples.terasort.TeraInputFormat;
import org.apache.hadoop.examples.terasort.TeraOutputFormat;
import org.apache.hadoop.fs.FileUtil;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Counters;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.Partitioner;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.lib.input.FileInputFormat;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;
import org.apache.hadoop.util.ToolRunner;
import ringmerge.hadoop.LoopbackCluster;

/**
 * Runs a whole job once, and prints a JSON line. Under LocalJobRunner the CPU time is this JVM's
 * while the job runs. On YARN it is what Hadoop counts for the tasks.
 */
final class TimedJob {
  private static final OperatingSystemMXBean OS =
      ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);
  private static final int REDUCES = 2;

  private TimedJob() {}

  /** Writes TeraGen's rows, or lines of the words that the workload "wordcount" has. */
  static void generate(Configuration options) throws Exception {
    Path dir = Path.of(options.get("rig.dir"));
    long bytes = options.getLong("rig.bytes", 0);
    if (options.get("rig.job").equals("sort")) {
      Configuration conf = new Configuration();
      conf.setInt(MRJobConfig.NUM_MAPS, 1);
      conf.set("hadoop.tmp.dir", options.get("rig.scratch"));
      if (ToolRunner.run(conf, new TeraGen(), new String[] {"" + bytes / 100, "" + dir}) != 0) {
        throw new IOException("TeraGen failed");
      }
      return;
    }
    SplittableRandom random = new SplittableRandom(1);
    Files.createDirectory(dir);
    try (BufferedWriter text = Files.newBufferedWriter(dir.resolve("text"))) {
      for (long words = 1; bytes > 0; words++) {
        String word = Workload.word(Workload.zipf(random, 20));
        text.append(word).append(words % 12 == 0 ? '\n' : ' ');
        bytes -= word.length() + 1;
      }
    }
  }

  static void run(Configuration options) throws Exception {
    if (!options.getBoolean("rig.yarn", false)) {
      Configuration conf = new Configuration();
      conf.set("hadoop.tmp.dir", options.get("rig.scratch"));
      conf.setClass("fs.file.impl", NoForkFileSystem.class, NoForkFileSystem.class);
      conf.setInt(Job.COMPLETION_POLL_INTERVAL_KEY, 50);
      run(conf, options);
      return;
    }
    // The tasks' JVMs compile and collect as they do by default.
    Configuration site = new Configuration(false);
    String flags = "-XX:CompressedClassSpaceSize=64m --add-opens=java.base/java.lang=ALL-UNNAMED";
    site.set(MRJobConfig.MAPRED_MAP_ADMIN_JAVA_OPTS, flags);
    site.set(MRJobConfig.MAPRED_REDUCE_ADMIN_JAVA_OPTS, flags);
    site.setFloat("yarn.nodemanager.vmem-pmem-ratio", 8);
    site.setFloat(MRJobConfig.COMPLETED_MAPS_FOR_REDUCE_SLOWSTART, 1);
    try (LoopbackCluster cluster = new LoopbackCluster(site)) {
      run(cluster.plugin(), options);
    }
  }

  private static void run(Configuration conf, Configuration options) throws Exception {
    options.forEach(setting -> conf.set(setting.getKey(), setting.getValue()));
    Path output = Path.of(conf.get("rig.scratch"), "output");
    FileUtil.fullyDelete(output.toFile());
    Job job = job(conf);
    FileOutputFormat.setOutputPath(job, JobDirectory.hadoopPath(output));

    final long cpuStart = OS.getProcessCpuTime();
    final long start = System.nanoTime();
    if (!job.waitForCompletion(false)) {
      throw new IOException("the job failed");
    }
    Map<String, Object> report = new LinkedHashMap<>();
    report.put("wall_s", (System.nanoTime() - start) / 1e9);
    long cpuNs = OS.getProcessCpuTime() - cpuStart;
    Counters counters = job.getCounters();
    report.put("cpu_s", conf.getBoolean("rig.yarn", false)
        ? counters.findCounter(TaskCounter.CPU_MILLISECONDS).getValue() / 1e3 : cpuNs / 1e9);
    report.put("maps", counters.findCounter(TaskCounter.SHUFFLED_MAPS).getValue() / REDUCES);
    report.put("native_maps", counters.findCounter("ringmerge", "NATIVE_MAPS").getValue());
    report.put("delegated", counters.findCounter("ringmerge", "DELEGATED_TASKS").getValue());
    report.put("sha256", digest(output));
    FileUtil.fullyDelete(output.toFile());
    System.out.println(JobDirectory.JSON.toJson(report));
  }

  private static Job job(Configuration conf) throws IOException {
    Job job = Job.getInstance(conf);
    job.setNumReduceTasks(REDUCES);
    FileInputFormat.setInputPaths(job, JobDirectory.hadoopPath(Path.of(conf.get("rig.dir"))));
    FileInputFormat.setMinInputSplitSize(job, conf.getLong("rig.split", 0));
    FileInputFormat.setMaxInputSplitSize(job, conf.getLong("rig.split", 0));
    job.setOutputKeyClass(Text.class);
    if (conf.get("rig.job").equals("sort")) {
      job.setInputFormatClass(TeraInputFormat.class);
      job.setPartitionerClass(ByFirstByte.class);
      job.setOutputValueClass(Text.class);
      job.setOutputFormatClass(TeraOutputFormat.class);
    } else {
      job.setMapperClass(WordCount.TokenizerMapper.class);
      job.setCombinerClass(WordCount.IntSumReducer.class);
      job.setReducerClass(WordCount.IntSumReducer.class);
      job.setOutputValueClass(IntWritable.class);
    }
    return job;
  }

  /** TeraSort's total order, without its sampling. */
  static final class ByFirstByte extends Partitioner<Text, Text> {
    @Override
    public int getPartition(Text key, Text value, int partitions) {
      return (key.getBytes()[0] & 0xff) * partitions >> 8;
    }
  }

  private static String digest(Path output) throws Exception {
    MessageDigest digest = MessageDigest.getInstance("SHA-256");
    try (Stream<Path> files = Files.list(output)) {
      for (Path part : files.sorted().toList()) {
        if (part.getFileName().toString().startsWith("part-")) {
          try (InputStream bytes = Files.newInputStream(part)) {
            bytes.transferTo(new DigestOutputStream(OutputStream.nullOutputStream(), digest));
          }
        }
      }
    }
    return HexFormat.of().formatHex(digest.digest());
  }
}
