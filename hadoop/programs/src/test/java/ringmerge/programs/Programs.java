package ringmerge.programs;

import static java.util.Collections.nCopies;
import static java.util.stream.Collectors.toList;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.stream.Stream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.lib.input.FileInputFormat;
import org.apache.hadoop.mapreduce.lib.output.FileOutputFormat;

/** The input of every program, and what it means for a program's two runs to agree. */
final class Programs {
  static final int MAPS = 3;
  static final int REDUCES = 2;

  /** UTF-8 and UTF-16 order the last two differently. */
  private static final String[] STEMS = {"a", "ab", "B", "wörd", "ｚ", "😀"};

  /** Its output must not depend on the order of equal keys, which Hadoop leaves open. */
  interface Program {
    List<String> run(Map<String, String> settings, Path output) throws Exception;
  }

  /** Lines of a word, a signed number and an amount, with tabs between them. */
  final Path input;
  private final Path dir;

  /** One word in 20 and one number in 20 are written as {@code missing}. */
  Programs(Path dir, String missing) throws IOException {
    this.dir = dir;
    input = Files.createDirectories(dir.resolve("input"));
    Random random = new Random(1);
    for (int map = 0; map < MAPS; map++) {
      List<String> lines = new ArrayList<>();
      for (int line = 0; line < 1000; line++) {
        String word = STEMS[random.nextInt(STEMS.length)] + random.nextInt(120);
        String number = String.valueOf(random.nextInt(600) - 300);
        lines.add(String.join("\t", random.nextInt(20) == 0 ? missing : word,
            random.nextInt(20) == 0 ? missing : number, String.valueOf(random.nextInt(1000))));
      }
      Files.write(input.resolve(map + ".txt"), lines);
    }
  }

  /** Runs the program without the plugin and with both halves, which must use this order. */
  void assertNative(String order, Program program) throws Exception {
    Map<String, String> settings = settings();
    List<String> expected;
    int reduces;
    try (TaskLog stock = new TaskLog()) {
      expected = program.run(settings, dir.resolve("stock"));
      reduces = stock.counters.size();
      assertFalse(expected.isEmpty(), "no output");
      assertTrue(stock.sum("Shuffled Maps") > reduces, "no reduce merged several maps");
      assertEquals(0, stock.sum("NATIVE_TASKS") + stock.sum("DELEGATED_TASKS"));
    }
    settings.put(MRConfig.SHUFFLE_CONSUMER_PLUGIN, "ringmerge.hadoop.RingmergeShuffle");
    settings.put(
        MRJobConfig.MAP_OUTPUT_COLLECTOR_CLASS_ATTR, "ringmerge.hadoop.RingmergeCollector");
    settings.put("ringmerge.map.small", "0");
    try (TaskLog plugin = new TaskLog()) {
      assertIterableEquals(expected, program.run(settings, dir.resolve("plugin")), "output");
      assertEquals(reduces, plugin.counters.size(), "reduces");
      assertEquals(0, plugin.sum("DELEGATED_TASKS"), "delegated tasks " + plugin.delegations);
      assertEquals(reduces, plugin.sum("NATIVE_TASKS"), "native tasks");
      assertEquals(nCopies(reduces, order), plugin.orders, "orders");
      assertEquals(Collections.emptyList(), plugin.delegations);
      assertEquals(Collections.singleton(order), plugin.mapOrders, "the maps' orders");
    }
  }

  /** What both runs share: small buffers, and short waits between polls. */
  private Map<String, String> settings() {
    Map<String, String> settings = new HashMap<>();
    settings.put("hadoop.tmp.dir", dir.resolve("tmp").toString());
    settings.put("mapreduce.jobtracker.staging.root.dir", dir.resolve("staging").toString());
    settings.put(MRJobConfig.IO_SORT_MB, "4");
    settings.put(Job.COMPLETION_POLL_INTERVAL_KEY, "50");
    settings.put(Job.PROGRESS_MONITOR_POLL_INTERVAL_KEY, "50");
    return settings;
  }

  static Configuration configuration(Map<String, String> settings) {
    Configuration conf = new Configuration();
    settings.forEach(conf::set);
    return conf;
  }

  /** Runs a job over the input, and returns its lines. */
  List<String> run(Job job, Path output) throws Exception {
    job.setNumReduceTasks(REDUCES);
    FileInputFormat.setInputPaths(job, input.toString());
    FileOutputFormat.setOutputPath(job, new org.apache.hadoop.fs.Path(output.toUri()));
    assertTrue(job.waitForCompletion(true), "the job failed: see its log");
    return lines(output);
  }

  /** The lines of all parts, in order. */
  static List<String> lines(Path output) throws IOException {
    List<String> lines = new ArrayList<>();
    try (Stream<Path> files = Files.list(output)) {
      for (Path file : files.sorted().collect(toList())) {
        if (file.getFileName().toString().startsWith("part-")) {
          lines.addAll(Files.readAllLines(file));
        }
      }
    }
    return lines;
  }
}
