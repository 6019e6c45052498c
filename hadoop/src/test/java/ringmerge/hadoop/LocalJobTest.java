package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static ringmerge.hadoop.Jobs.REDUCES;
import static ringmerge.hadoop.Jobs.run;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.Reducer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

/** Whole jobs under LocalJobRunner, where the JVM outlives its tasks. */
@Timeout(120)
class LocalJobTest {
  private static final List<Long> THREADS_AT_FAILURE = new CopyOnWriteArrayList<>();

  @TempDir
  Path dir;

  private Configuration stock() {
    Configuration conf = new Configuration();
    conf.set(MRConfig.FRAMEWORK_NAME, MRConfig.LOCAL_FRAMEWORK_NAME);
    conf.set("hadoop.tmp.dir", dir.resolve("tmp").toString());
    conf.setInt(Job.COMPLETION_POLL_INTERVAL_KEY, 100);
    return conf;
  }

  private Configuration plugin() {
    Configuration conf = stock();
    conf.set(MRConfig.SHUFFLE_CONSUMER_PLUGIN, RingmergeShuffle.class.getName());
    conf.set(MRJobConfig.MAP_OUTPUT_COLLECTOR_CLASS_ATTR, RingmergeCollector.class.getName());
    return conf;
  }

  @Test
  void wordCountRunsNatively() throws Exception {
    Jobs jobs = new Jobs(dir);
    run(jobs.wordCount(plugin())).assertTasks(REDUCES, 0).assertSame(run(jobs.wordCount(stock())));
    EngineThreads.awaitNone();
  }

  @Test
  void keyOverTheEnginesLimitGetsThrough() throws Exception {
    Jobs jobs = new Jobs(dir);
    run(jobs.atTheLimits(plugin())).assertTasks(1, 1).assertSame(run(jobs.atTheLimits(stock())));
  }

  @Test
  void reducerThatThrowsLeavesNoEngineBehind() throws Exception {
    Job job = new Jobs(dir).wordCount(plugin());
    job.setReducerClass(Throws.class);
    assertFalse(job.waitForCompletion(false));
    assertEquals(REDUCES, THREADS_AT_FAILURE.size());
    assertTrue(THREADS_AT_FAILURE.stream().allMatch(count -> count > 0));
    EngineThreads.awaitNone();
  }

  static final class Throws extends Reducer<Text, IntWritable, Text, IntWritable> {
    @Override
    protected void reduce(Text key, Iterable<IntWritable> values, Context context)
        throws IOException {
      THREADS_AT_FAILURE.add(EngineThreads.count());
      throw new IOException("this reducer always fails");
    }
  }
}
