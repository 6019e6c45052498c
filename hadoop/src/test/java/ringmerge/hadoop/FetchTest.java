package ringmerge.hadoop;

import static org.apache.hadoop.mapred.TaskCompletionEvent.Status.OBSOLETE;
import static org.apache.hadoop.mapred.TaskCompletionEvent.Status.SUCCEEDED;
import static org.apache.hadoop.mapred.TaskCompletionEvent.Status.TIPFAILED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.FutureTask;
import java.util.function.BooleanSupplier;
import javax.crypto.spec.SecretKeySpec;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import ringmerge.rig.LoopbackShuffleHandler;
import ringmerge.rig.StandInTask;

/** The plugin against Hadoop's ShuffleHandler: what is fetched, and who is blamed when not. */
class FetchTest extends ShuffleFixture {
  private StandInTask task;
  private ShuffleConsumerPlugin.Context<Object, Object> context;
  private FutureTask<List<String>> records;

  @Test
  void followsEventsAndReportsDeadHost() throws Exception {
    write(WORDS, "mapreduce.reduce.shuffle.connect.timeout=1500");
    String lost = job.attempt('m', 0, 7);
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1)) {
      prepare();
      task.announce(lost, SUCCEEDED, closedPort());
      task.announce(job.maps().get(1), SUCCEEDED, server.hosts().get(0));
      start();
      await(() -> !task.reports().isEmpty());
      assertEquals(List.of(lost), task.reports());

      task.announce(lost, OBSOLETE, "");
      task.announce(job.maps().get(0), SUCCEEDED, server.hosts().get(0));
      task.announce(job.maps().get(2), TIPFAILED, "");
      assertEquals(2 * RECORDS_OF_ONE_MAP, records.get().size());
    }
    assertEquals(2, task.counter(TaskCounter.SHUFFLED_MAPS));
    assertEquals(1, task.counter(TaskCounter.FAILED_SHUFFLE));
    assertEquals(1, task.counter("Shuffle Errors", "IO_ERROR"));
  }

  @Test
  void eachOfManyLostMapsGetsItsThreeReports() throws Exception {
    create(Text.class, 200, "mapreduce.reduce.shuffle.retry-delay.max.ms=1",
        "mapreduce.reduce.shuffle.max-host-failures=0");
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1)) {
      prepare();
      task.announceAll(server.hosts());
      start();
      await(() -> {
        List<String> reports = task.reports();
        return job.maps().stream().allMatch(map -> Collections.frequency(reports, map) >= 3);
      });
      records.cancel(true);
    }
    EngineThreads.awaitNone();
  }

  @Test
  void damagedMapIsReportedAndItsNeighboursAreNot() throws Exception {
    write(WORDS);
    String damaged = job.maps().get(1);
    byte[] whole = Files.readAllBytes(job.mapOutput(damaged));
    Files.write(job.mapOutput(damaged), new byte[whole.length]);
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1)) {
      prepare();
      task.announceAll(server.hosts());
      start();
      await(() -> !task.reports().isEmpty());
      Files.write(job.mapOutput(damaged), whole);
      assertServedBy("NATIVE_TASKS");
      assertEquals(List.of(damaged), task.reports());
    }
  }

  /** Hadoop signs as its own settings say whatever the key is called, and the engine does not. */
  @ParameterizedTest
  @ValueSource(strings = {"HmacSHA256", "HmacSM3"})
  void failureThatOnlyTheEngineHasBlamesNoMap(String algorithm) throws Exception {
    write(WORDS, "mapreduce.reduce.shuffle.max-host-failures=0");
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1)) {
      prepare();
      byte[] secret = context.getReduceTask().getShuffleSecret().getEncoded();
      context.getReduceTask().setShuffleSecret(new SecretKeySpec(secret, algorithm));
      task.announceAll(server.hosts());
      start();
      assertServedBy("DELEGATED_TASKS");
    }
    assertEquals(List.of(), task.reports());
    assertEquals(0, task.counter(TaskCounter.FAILED_SHUFFLE));
  }

  @Test
  void readTimeoutOfZeroIsNoLimit() throws Exception {
    write(WORDS, "mapreduce.reduce.shuffle.read.timeout=0");
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1)) {
      prepare();
      task.announceAll(server.hosts());
      start();
      assertServedBy("NATIVE_TASKS");
    }
    assertEquals(0, task.counter(TaskCounter.FAILED_SHUFFLE));
  }

  private void prepare() throws Exception {
    task = new StandInTask(job, conf, dir.resolve("scratch"));
    context = task.context();
  }

  private void start() {
    records = new FutureTask<>(() -> drain(new RingmergeShuffle<>(), context));
    new Thread(records).start();
  }

  private void assertServedBy(String counter) throws Exception {
    assertEquals(MAPS * RECORDS_OF_ONE_MAP, records.get().size());
    assertEquals(MAPS, task.counter(TaskCounter.SHUFFLED_MAPS));
    assertEquals(1, task.counter("ringmerge", counter));
  }

  private void await(BooleanSupplier condition) throws InterruptedException {
    while (!condition.getAsBoolean()) {
      assertFalse(records.isDone(), "the shuffle ended with maps missing");
      Thread.sleep(20);
    }
  }

  private static String closedPort() throws IOException {
    try (ServerSocket socket = new ServerSocket(0, 1, InetAddress.getByName("127.0.0.1"))) {
      return "127.0.0.1:" + socket.getLocalPort();
    }
  }
}
