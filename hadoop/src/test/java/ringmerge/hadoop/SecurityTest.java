package ringmerge.hadoop;

import static org.apache.hadoop.mapred.TaskCompletionEvent.Status.SUCCEEDED;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.file.Files;
import java.util.List;
import java.util.Random;
import javax.net.ssl.SSLException;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.security.TokenCache;
import org.apache.hadoop.mapreduce.task.reduce.Shuffle;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.security.ssl.SSLFactory;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;
import ringmerge.rig.LoopbackShuffleHandler;
import ringmerge.rig.StandInTask;

/** Map outputs that Hadoop has encrypted, and Hadoop's ShuffleHandler under TLS. */
class SecurityTest extends ShuffleFixture {
  private static final String ENCRYPTED = "mapreduce.job.encrypted-intermediate-data=true";

  @ParameterizedTest
  @ValueSource(ints = {128, 192, 256})
  void encryptedMapOutputsAreReadFromFilesAndFromServer(int bits) throws Exception {
    setSpillKey(bits);
    padding = hash -> hash % 7 == 0 ? 50_000 : 0;
    write(WORDS, ENCRYPTED, "mapreduce.map.output.compress=" + (bits == 192));
    assertAsStock("NATIVE_TASKS");
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1)) {
      assertFetchedNatively(server.hosts());
    }
  }

  @Test
  void anotherCipherIsDelegated() throws Exception {
    setSpillKey(128);
    write(WORDS, ENCRYPTED, "hadoop.security.crypto.cipher.suite=SM4/CTR/NoPadding",
        "hadoop.security.crypto.jce.provider=BC");
    assertAsStock("DELEGATED_TASKS");
  }

  @Test
  void taskThatResumesInJavaEncryptsItsFilesToo() throws Exception {
    setSpillKey(128);
    write(r -> new Text(r.nextInt(300) == 0 ? "z".repeat(70_000) : "plain" + r.nextInt()),
        ENCRYPTED, "mapreduce.task.io.sort.factor=2");
    List<String> expected = drain(new Shuffle<>(), localTask().context());
    var context = localTask().context();
    var stock = new StockShuffle<>(context, new TaskCounters(context));
    var records = stock.resumeAfter(new Prefix());
    List<String> files = OpenFiles.contentsUnder(dir.resolve("scratch"));
    assertEquals(2, files.size());
    assertFalse(files.stream().anyMatch(file -> file.contains("plain")));
    assertEquals(expected, read(records, Integer.MAX_VALUE));
    stock.close();
  }

  @ParameterizedTest
  @CsvSource({"RSA, TLSv1.2, false", "RSA, TLSv1.2, true", "EC, TLSv1.2, true",
      "RSA, TLSv1.3, true", "EC, TLSv1.3, true"})
  void tlsRunsNatively(String keyType, String protocol, boolean checksClient) throws Exception {
    write(WORDS, "hadoop.ssl.enabled.protocols=" + protocol,
        "hadoop.ssl.require.client.cert=" + checksClient);
    Stores.create(conf, dir, "server", "localhost", keyType);
    Stores.create(conf, dir, "client", "anyone", keyType);
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1, conf)) {
      assertFetchedNatively(List.of(server.hosts().get(0).replace("127.0.0.1", "localhost")));
    }
  }

  @ParameterizedTest
  @CsvSource({"localhost, DEFAULT, true, true", "localhost, DEFAULT, false, false",
      "other.test, DEFAULT, true, false", "other.test, STRICT, true, false",
      "other.test, DEFAULT_AND_LOCALHOST, true, true", "other.test, ALLOW_ALL, true, true",
      "other.test, ALLOW_ALL, false, false"})
  void engineTakesTheCertificatesThatHadoopTakes(String name, String verifier, boolean isTrusted,
      boolean isTaken) throws Exception {
    write(WORDS, "hadoop.ssl.hostname.verifier=" + verifier);
    Stores.create(conf, dir, "server", name, "RSA");
    try (LoopbackShuffleHandler server = new LoopbackShuffleHandler(job, 1, conf)) {
      if (!isTrusted) {
        Stores.create(conf, Files.createDirectory(dir.resolve("other")), "server", name, "RSA");
      }
      String host = server.hosts().get(0).replace("127.0.0.1", "localhost");
      assertEquals(isTaken, hadoopConnects(host));
      assertEquals(isTaken, engineFetches(host));
    }
  }

  private boolean hadoopConnects(String host) throws Exception {
    SSLFactory factory = new SSLFactory(SSLFactory.Mode.CLIENT, conf);
    factory.init();
    var connection = factory.configure(
        (HttpURLConnection) URI.create("https://" + host).toURL().openConnection());
    try {
      connection.connect();
      return true;
    } catch (IOException e) {
      assertTrue(e instanceof SSLException || e.getMessage().contains("hostname"), e.toString());
      return false;
    } finally {
      connection.disconnect();
      factory.destroy();
    }
  }

  private boolean engineFetches(String host) throws Exception {
    EngineSettings settings =
        new EngineSettings(new StandInTask(job, conf, dir.resolve("scratch")).context());
    Engine engine = Engine.start(settings);
    try {
      engine.fetchFrom(0, host, job.maps().get(0));
      while (engine.takeFetched().length == 0) {
        String[] failures = engine.takeFailures();
        if (failures.length > 0) {
          assertTrue(failures[2].startsWith("TLS failed"), failures[2]);
          return false;
        }
        Thread.sleep(10);
      }
      return true;
    } finally {
      engine.stop("the test is over");
      settings.close();
    }
  }

  private void assertFetchedNatively(List<String> hosts) throws Exception {
    List<String> expected = ours(localTask());
    StandInTask task = new StandInTask(job, conf, dir.resolve("scratch"));
    job.maps().forEach(map -> task.announce(map, SUCCEEDED, hosts.get(0)));
    assertEquals(expected, ours(task));
    assertEquals(1, task.counter("ringmerge", "NATIVE_TASKS"));
  }

  private static void setSpillKey(int bits) throws Exception {
    byte[] key = new byte[bits / 8];
    new Random(bits).nextBytes(key);
    Credentials credentials = new Credentials();
    TokenCache.setEncryptedSpillKey(key, credentials);
    UserGroupInformation.getCurrentUser().addCredentials(credentials);
  }
}
