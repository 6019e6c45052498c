package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static ringmerge.hadoop.Jobs.run;
import static ringmerge.hadoop.LoopbackCluster.COLLECTOR;
import static ringmerge.hadoop.LoopbackCluster.logLines;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.Reducer;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import ringmerge.hadoop.Jobs.Result;

/** A YARN cluster whose shuffle needs TLS with client certificates. */
@Tag("cluster")
@Timeout(600)
class SecuredClusterTest {
  private static final String SECRET = "words that must not reach a disk in the clear";

  @TempDir
  Path dir;

  @Test
  void encryptedJobRunsNativelyAndItsScratchHasNoPlainText() throws Exception {
    Configuration site = new Configuration(false);
    site.setBoolean("hadoop.ssl.require.client.cert", true);
    Stores.create(site, dir, "server", "localhost", "RSA");
    Stores.create(site, dir, "client", "task", "RSA");
    try (LoopbackCluster cluster = new LoopbackCluster(site)) {
      Jobs jobs = new Jobs(dir);
      String encrypted = "mapreduce.job.encrypted-intermediate-data=true";
      Result ours = run(job(jobs, cluster.plugin(encrypted, COLLECTOR))).assertTasks(1, 0);
      ours.assertSame(run(job(jobs, cluster.stock(encrypted))));
      assertTrue(ours.ours("SCRATCH_BYTES_WRITTEN") > 10 << 20);
      assertTrue(ours.count(Search.BYTES) >= ours.ours("SCRATCH_BYTES_WRITTEN"));
      assertEquals(0, ours.count(Search.FILES_WITH_PLAIN_TEXT));
      // The search finds what a job without encryption spills.
      Result plain = run(job(jobs, cluster.plugin())).assertTasks(1, 0);
      assertTrue(plain.count(Search.FILES_WITH_PLAIN_TEXT) > 0);

      assertEquals(Jobs.MAPS, ours.ours("NATIVE_MAPS"));
      List<String> summaries = logLines("ringmerge summary: fetched");
      assertEquals(2, summaries.size());
      assertTrue(summaries.get(0).contains("slowest host localhost:"), summaries.get(0));
      assertEquals(List.of(), logLines(SECRET));
    }
  }

  private static Job job(Jobs jobs, Configuration conf) throws IOException {
    conf.set("test.cluster", LoopbackCluster.DIR.toString());
    Job job = jobs.wordCount(conf);
    job.setMapperClass(Secrets.class);
    job.setMapOutputValueClass(Text.class);
    job.getConfiguration().unset("mapreduce.job.combine.class");
    job.setReducerClass(SearchesScratch.class);
    job.setNumReduceTasks(1);
    return job;
  }

  enum Search { BYTES, FILES_WITH_PLAIN_TEXT }

  /** Two such maps give more than the engine's share of a default container. */
  static final class Secrets extends Mapper<Object, Text, Text, Text> {
    @Override
    public void run(Context context) throws IOException, InterruptedException {
      Text value = new Text(SECRET.repeat(50));
      for (int record = 0; record < 15_000; record++) {
        context.write(new Text("k" + record % 100), value);
      }
    }
  }

  static final class SearchesScratch extends Reducer<Text, Text, Text, IntWritable> {
    @Override
    protected void setup(Context context) throws IOException {
      Path cluster = Path.of(context.getConfiguration().get("test.cluster"));
      for (String file : OpenFiles.contentsUnder(cluster)) {
        context.getCounter(Search.BYTES).increment(file.length());
        context.getCounter(Search.FILES_WITH_PLAIN_TEXT).increment(file.contains(SECRET) ? 1 : 0);
      }
    }

    @Override
    protected void reduce(Text key, Iterable<Text> values, Context context)
        throws IOException, InterruptedException {
      int hash = 0;
      for (Text value : values) {
        hash += value.hashCode();
      }
      context.write(key, new IntWritable(hash));
    }
  }
}
