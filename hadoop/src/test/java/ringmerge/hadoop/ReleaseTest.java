package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static ringmerge.hadoop.Jobs.REDUCES;
import static ringmerge.hadoop.Jobs.run;

import java.io.IOException;
import java.nio.file.Path;
import org.apache.hadoop.mapreduce.security.token.JobTokenSecretManager;
import org.apache.hadoop.util.VersionInfo;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/**
 * The plugin's jar on a YARN cluster of another release, or with another core-site.xml. The project
 * in hadoop/releases builds this for Java 8 and runs it; see scripts/test-hadoop-releases.
 */
@Tag("releases")
@Timeout(600)
class ReleaseTest {
  @TempDir
  static Path dir;
  private static LoopbackCluster cluster;
  private static Jobs jobs;

  @BeforeAll
  static void start() throws IOException {
    assertEquals(System.getProperty("hadoop.version"), VersionInfo.getVersion());
    assertEquals(System.getProperty("hmac"),
        JobTokenSecretManager.createSecretKey(new byte[1]).getAlgorithm());
    cluster = new LoopbackCluster();
    jobs = new Jobs(dir);
  }

  @AfterAll
  static void stop() {
    if (cluster != null) {
      cluster.close();
    }
  }

  @Test
  void wordCountRunsNatively() throws Exception {
    String encrypted = "mapreduce.job.encrypted-intermediate-data=true";
    Jobs.Result ours = run(jobs.wordCount(cluster.plugin(LoopbackCluster.COLLECTOR, encrypted)));
    ours.assertTasks(REDUCES, 0).assertSame(run(jobs.wordCount(cluster.stock(encrypted))));
    assertEquals(Jobs.MAPS, ours.ours("NATIVE_MAPS"));
  }

  /** The long key comes after more records than a batch holds, so its reduce has to resume. */
  @Test
  void jobAtTheLimitsFinishesInOneAttempt() throws Exception {
    run(jobs.atTheLimits(cluster.plugin(LoopbackCluster.COLLECTOR)))
        .assertTasks(1, 1).assertSame(run(jobs.atTheLimits(cluster.stock())));
  }
}
