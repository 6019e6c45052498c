package ringmerge.programs;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.nio.file.Path;
import java.util.Properties;
import org.apache.pig.ExecType;
import org.apache.pig.PigServer;
import org.apache.pig.backend.executionengine.ExecJob;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Pig scripts on MapReduce, over data with nulls. */
class PigTest {
  @TempDir
  Path dir;

  @Test
  void groupByString() throws Exception {
    assertNative("raw", "g = GROUP a BY word;"
        + "result = FOREACH g GENERATE group, COUNT_STAR(a), SUM(a.amount);");
  }

  @Test
  void groupByTwoColumns() throws Exception {
    assertNative("raw", "g = GROUP a BY (word, number / 100);"
        + "result = FOREACH g GENERATE FLATTEN(group), SUM(a.amount);");
  }

  /** Only the key is kept, because the rows of one key come in any order. */
  @Test
  void join() throws Exception {
    assertNative("raw", "j = JOIN a BY number FULL OUTER, b BY amount;"
        + "result = FOREACH j GENERATE a::number, b::amount;");
  }

  @Test
  void orderByString() throws Exception {
    assertNative("java", "words = FOREACH a GENERATE word; result = ORDER words BY word;");
  }

  @Test
  void orderByTwoColumnsOneDescending() throws Exception {
    assertNative("java", "pairs = FOREACH a GENERATE word, number;"
        + "result = ORDER pairs BY word, number DESC;");
  }

  private void assertNative(String order, String script) throws Exception {
    Programs programs = new Programs(dir, "");
    String load = " = LOAD '" + programs.input + "' AS (word:chararray, number:int, amount:int);";
    programs.assertNative(order, (settings, output) -> {
      Properties properties = new Properties();
      properties.putAll(settings);
      properties.put("pig.temp.dir", dir.resolve("tmp").toString());
      properties.put("pig.noSplitCombination", "true");
      properties.put("pig.jobcontrol.sleep", "50");
      PigServer pig = new PigServer(ExecType.LOCAL, properties);
      try {
        pig.setDefaultParallel(Programs.REDUCES);
        pig.registerQuery("a" + load + "b" + load + script);
        assertEquals(
            ExecJob.JOB_STATUS.COMPLETED, pig.store("result", output.toString()).getStatus());
        return Programs.lines(output);
      } finally {
        pig.shutdown();
      }
    });
  }
}
