package ringmerge.hadoop;

import static org.apache.hadoop.fs.CommonConfigurationKeys.IO_COMPRESSION_CODEC_LZ4_BUFFERSIZE_KEY;
import static org.apache.hadoop.fs.CommonConfigurationKeys.IO_COMPRESSION_CODEC_SNAPPY_BUFFERSIZE_KEY;
import static org.apache.hadoop.fs.CommonConfigurationKeysPublic.HADOOP_SECURITY_CRYPTO_CIPHER_SUITE_KEY;

import java.io.File;
import java.io.IOException;
import java.util.Arrays;
import javax.crypto.SecretKey;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.compress.CompressionCodec;
import org.apache.hadoop.io.compress.Lz4Codec;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.security.TokenCache;
import org.apache.hadoop.security.UserGroupInformation;

/**
 * What the engine has to know about a task; the JNI library reads these fields by name. There is an
 * instance only for a task that the engine can serve safely.
 */
final class EngineSettings {
  static final String THREADS = "ringmerge.threads";
  static final String NATIVE_ATTEMPTS = "ringmerge.native.attempts";

  /** A restarted application master numbers attempts from the next multiple of this. */
  private static final int ATTEMPTS_OF_ONE_MASTER = 1000;
  private static final int THREADS_MAX = 1024;
  /** Under the job's comparator, the engine's threads only fetch and decode. */
  private static final int JAVA_ORDER_THREADS_MAX = 4;
  private static final String AES = "AES/CTR/NoPadding";

  final KeyOrder order;
  /** Null unless the job's own comparator decides the order. */
  final JobComparator comparator;
  /** Null unless the stock shuffle would run one. */
  final JobCombiner<?, ?> combiner;
  /** Empty unless the intermediate data is encrypted. */
  final byte[] spillKey;
  /** Null unless map outputs are fetched through TLS. */
  final ShuffleTls tls;
  final boolean reducesInProcess;
  final MemoryBudget budget;
  final long memoryBytes;
  final int threads;
  final String[] scratchDirs;
  /** The codec's class, or "none". */
  final String codec;
  final int codecBufferBytes;
  final int maps;
  final String jobId;
  final int partition;
  /** Empty where the map outputs are local files. */
  final byte[] secret;
  /** Java's name for the algorithm that signs requests. */
  final String hmac;
  /** Zero means no limit. */
  final long readTimeoutMs;
  /** The end of an error's message, which says what the task's next attempt will do. */
  final String nextAttempt;

  EngineSettings(Context<?, ?> context) throws DelegateException {
    JobConf conf = context.getJobConf();
    nextAttempt = admitAttempt(conf, context.getReduceId().getId() % ATTEMPTS_OF_ONE_MASTER);
    order = KeyOrder.of(conf);
    comparator = order.basis == KeyOrder.Basis.JAVA
        ? new JobComparator(conf.getOutputKeyComparator(), context.getReporter()) : null;
    combiner = context.getCombinerClass() == null ? null : new JobCombiner<>(context);
    spillKey = spillKey(conf);
    reducesInProcess = MemoryBudget.reducesInProcess(conf);
    budget = MemoryBudget.of(conf, context.getLocalMapFiles() != null);
    memoryBytes = budget.bytes;
    // The node's other cores belong to other containers.
    long cores = Math.min(Math.max(2, Container.cores(conf)),
        comparator == null ? THREADS_MAX : JAVA_ORDER_THREADS_MAX);
    threads =
        (int) Setting.number(conf, THREADS, cores, 1, THREADS_MAX, "a number from 1 to 1024");
    scratchDirs = scratchDirs(conf);
    CompressionCodec compression = context.getCodec();
    codec = compression == null ? "none" : compression.getClass().getName();
    codecBufferBytes = conf.getInt(compression instanceof Lz4Codec
        ? IO_COMPRESSION_CODEC_LZ4_BUFFERSIZE_KEY
        : IO_COMPRESSION_CODEC_SNAPPY_BUFFERSIZE_KEY, 256 << 10);
    readTimeoutMs = conf.getInt(MRJobConfig.SHUFFLE_READ_TIMEOUT, 180_000);
    maps = conf.getNumMapTasks();
    jobId = context.getReduceId().getJobID().toString();
    partition = context.getReduceId().getTaskID().getId();
    SecretKey key = context.getReduceTask().getShuffleSecret();
    secret = key == null ? new byte[0] : key.getEncoded();
    // Hadoop takes the algorithm from this node's settings, not the job's, and names it in the key.
    hmac = key == null ? "HmacSHA1" : key.getAlgorithm();
    tls = context.getLocalMapFiles() == null
        && conf.getBoolean(MRConfig.SHUFFLE_SSL_ENABLED_KEY, false) ? new ShuffleTls(conf) : null;
  }

  private static byte[] spillKey(JobConf conf) throws DelegateException {
    if (!CryptoUtils.isEncryptedSpillEnabled(conf)) {
      return new byte[0];
    }
    String suite = conf.get(HADOOP_SECURITY_CRYPTO_CIPHER_SUITE_KEY, AES);
    if (!suite.equals(AES)) {
      throw new DelegateException(
          HADOOP_SECURITY_CRYPTO_CIPHER_SUITE_KEY + " is " + suite + ", and the engine has " + AES);
    }
    try {
      byte[] key =
          TokenCache.getEncryptedSpillKey(UserGroupInformation.getCurrentUser().getCredentials());
      if (key == null || key.length == 0) {
        throw new DelegateException("the task has no key for its encrypted map outputs");
      }
      return key;
    } catch (IOException e) {
      throw new DelegateException("the task's credentials cannot be read: " + e);
    }
  }

  void close() {
    if (tls != null) {
      tls.close();
    }
  }

  /**
   * A task cannot know why its earlier attempts ended. If the engine was the cause, leaving the
   * later ones to Hadoop lets the job finish. Returns the text of {@link #nextAttempt}.
   */
  private static String admitAttempt(JobConf conf, int attempt) throws DelegateException {
    long allowed = Setting.number(conf, NATIVE_ATTEMPTS, 1, 0, Long.MAX_VALUE, "0 or more");
    if (allowed == 0) {
      throw new DelegateException("the job has opted out with " + NATIVE_ATTEMPTS + "=0");
    }
    if (attempt >= allowed) {
      throw new DelegateException("this task has had " + attempt + " attempts already, and "
          + NATIVE_ATTEMPTS + " is " + allowed);
    }
    return attempt + 1 == allowed
        ? ". The task's next attempt, if it has one, is delegated to the stock shuffle."
        : ". The task is delegated to the stock shuffle after " + allowed + " attempts ("
            + NATIVE_ATTEMPTS + ").";
  }

  /** As in Hadoop, a bad disk is passed over. */
  private static String[] scratchDirs(JobConf conf) throws DelegateException {
    String[] usable = Arrays.stream(conf.getTrimmedStrings(MRConfig.LOCAL_DIR))
        .map(dir -> new File(new Path(dir).toUri().getPath()))
        .filter(dir -> (dir.mkdirs() || dir.isDirectory()) && dir.canWrite())
        .map(File::getAbsolutePath)
        .toArray(String[]::new);
    if (usable.length == 0) {
      throw new DelegateException("no directory of " + MRConfig.LOCAL_DIR + " is writable");
    }
    return usable;
  }

  @Override
  public String toString() {
    return (memoryBytes >> 20) + " MiB, " + threads + " threads, order " + order.name
        + ", codec " + codec + (secret.length == 0 ? "" : ", " + hmac)
        + (tls == null ? "" : ", TLS") + (spillKey.length == 0 ? "" : ", encrypted")
        + (combiner == null ? "" : ", combiner");
  }
}
