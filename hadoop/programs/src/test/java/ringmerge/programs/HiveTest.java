package ringmerge.programs;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.ql.Driver;
import org.apache.hadoop.hive.ql.session.SessionState;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Hive queries on MapReduce, over data with nulls, with an embedded metastore. */
class HiveTest {
  private static HiveConf base;

  @TempDir
  Path dir;

  @BeforeAll
  static void startHive(@TempDir Path home) {
    base = new HiveConf();
    base.set("javax.jdo.option.ConnectionURL", "jdbc:derby:memory:metastore;create=true");
    base.set("datanucleus.schema.autoCreateAll", "true");
    base.set("hive.metastore.schema.verification", "false");
    base.set("hive.metastore.warehouse.dir", home.resolve("warehouse").toString());
    base.set("hive.exec.scratchdir", home.resolve("scratch").toString());
    base.set("hive.exec.local.scratchdir", home.resolve("local").toString());
    base.set("hive.execution.engine", "mr");
    base.set("hive.exec.counters.pull.interval", "50");
    // A map for each file, and joins in the reduces.
    base.set("hive.input.format", "org.apache.hadoop.hive.ql.io.HiveInputFormat");
    base.set("hive.auto.convert.join", "false");
    base.setInt("mapreduce.job.reduces", Programs.REDUCES);
    SessionState.start(base);
  }

  @AfterAll
  static void stopHive() throws Exception {
    SessionState.get().close();
  }

  @Test
  void groupBy() throws Exception {
    assertNative("SELECT word, COUNT(*), SUM(amount) FROM $t GROUP BY word");
  }

  @Test
  void countDistinct() throws Exception {
    assertNative("SELECT word, COUNT(DISTINCT num), COUNT(DISTINCT amount) FROM $t GROUP BY word");
  }

  @Test
  void join() throws Exception {
    assertNative("SELECT a.word, COUNT(*), SUM(b.num) FROM $t a JOIN $t b ON a.num = b.amount"
        + " GROUP BY a.word");
  }

  @Test
  void orderByDescending() throws Exception {
    assertNative("SELECT word, num, amount FROM $t ORDER BY word DESC, num, amount DESC");
  }

  private void assertNative(String query) throws Exception {
    Programs programs = new Programs(dir, "\\N");
    String table = dir.getFileName().toString().replaceAll("\\W", "");
    run(base, "CREATE EXTERNAL TABLE " + table + " (word STRING, num INT, amount INT)"
        + " ROW FORMAT DELIMITED FIELDS TERMINATED BY '\\t' LOCATION '" + programs.input + "'");
    programs.assertNative("bytes", (settings, output) -> {
      HiveConf conf = new HiveConf(base);
      settings.forEach(conf::set);
      return run(conf, query.replace("$t", table));
    });
  }

  private static List<String> run(HiveConf conf, String statement) throws Exception {
    List<String> rows = new ArrayList<>();
    try (Driver driver = new Driver(conf)) {
      driver.run(statement);
      driver.setMaxRows(Integer.MAX_VALUE);
      driver.getResults(rows);
    }
    return rows;
  }
}
