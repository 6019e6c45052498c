package ringmerge.hadoop;

import static org.apache.hadoop.fs.CommonConfigurationKeys.IO_COMPRESSION_CODEC_LZ4_BUFFERSIZE_KEY;
import static org.apache.hadoop.fs.CommonConfigurationKeys.IO_COMPRESSION_CODEC_SNAPPY_BUFFERSIZE_KEY;
import static org.apache.hadoop.fs.CommonConfigurationKeysPublic.HADOOP_SECURITY_CRYPTO_CIPHER_SUITE_KEY;

import java.io.IOException;
import javax.crypto.SecretKey;
import org.apache.hadoop.io.compress.CompressionCodec;
import org.apache.hadoop.io.compress.Lz4Codec;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.security.TokenCache;
import org.apache.hadoop.security.UserGroupInformation;

/** The settings of a reduce's shuffle. */
final class EngineSettings extends TaskSettings {
  private static final String AES = "AES/CTR/NoPadding";

  /** Null unless the stock shuffle would run a combiner. */
  final JobCombiner<?, ?> combiner;
  /** Empty unless the intermediate data is encrypted. */
  final byte[] spillKey;
  /** Null unless map outputs are fetched through TLS. */
  final ShuffleTls tls;
  final boolean reducesInProcess;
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
  /** Zero means no timeout. */
  final long readTimeoutMs;

  EngineSettings(Context<?, ?> context) throws DelegateException {
    super(context.getJobConf(), TaskKind.REDUCE, TaskAttemptID.downgrade(context.getReduceId()),
        context.getLocalMapFiles() != null);
    JobConf conf = context.getJobConf();
    comparator = order.basis == KeyOrder.Basis.JAVA
        ? new JobComparator(conf.getOutputKeyComparator(), context.getReporter()) : null;
    combiner = context.getCombinerClass() == null ? null : new JobCombiner<>(context);
    spillKey = spillKey(conf);
    reducesInProcess = TaskKind.REDUCE.runsProcess(conf);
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
    // Hadoop takes the algorithm from the worker's settings, not the job's, and puts it in the key.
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

  @Override
  public String toString() {
    return (memoryBytes >> 20) + " MiB, " + threads + " threads, order " + order.name
        + ", codec " + codec + (secret.length == 0 ? "" : ", " + hmac)
        + (tls == null ? "" : ", TLS") + (spillKey.length == 0 ? "" : ", encrypted")
        + (combiner == null ? "" : ", combiner");
  }
}
