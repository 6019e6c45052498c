package ringmerge.programs;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.nio.file.Path;
import java.nio.file.Paths;
import org.apache.hadoop.streaming.StreamJob;
import org.apache.hadoop.util.ToolRunner;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Streaming jobs whose combiner and reducer are Python processes. */
class StreamingTest {
  @TempDir
  Path dir;

  @Test
  void textKeys() throws Exception {
    assertNative("org.apache.hadoop.io.Text", "cut -f1,3");
  }

  @Test
  void keyFields() throws Exception {
    assertNative("key-fields", "cat",
        "stream.num.map.output.key.fields=2",
        "stream.num.reduce.output.key.fields=2",
        "mapreduce.job.output.key.comparator.class="
            + "org.apache.hadoop.mapred.lib.KeyFieldBasedComparator",
        "mapreduce.partition.keycomparator.options=-k2,2nr -k1,1");
  }

  private void assertNative(String order, String mapper, String... options) throws Exception {
    String sum = "python3 " + Paths.get(getClass().getResource("/sum.py").toURI());
    Programs programs = new Programs(dir, "0");
    programs.assertNative(order, (settings, output) -> {
      for (String option : options) {
        settings.put(option.split("=")[0], option.split("=")[1]);
      }
      String[] args = {
          "-input", programs.input.toString(), "-output", output.toString(),
          "-mapper", mapper, "-combiner", sum, "-reducer", sum,
          "-numReduceTasks", String.valueOf(Programs.REDUCES)};
      assertEquals(0, ToolRunner.run(Programs.configuration(settings), new StreamJob(), args));
      return Programs.lines(output);
    });
  }
}
