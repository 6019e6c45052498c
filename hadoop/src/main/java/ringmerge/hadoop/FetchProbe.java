package ringmerge.hadoop;

import java.io.DataInputStream;
import java.io.IOException;
import java.net.ConnectException;
import java.net.HttpURLConnection;
import java.net.SocketTimeoutException;
import java.net.URI;
import java.net.URL;
import javax.crypto.SecretKey;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.io.WritableUtils;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.security.SecureShuffleUtils;
import org.apache.hadoop.mapreduce.task.reduce.ShuffleHeader;
import ringmerge.hadoop.FetchFailures.Outcome;

/** Requests one map output as Hadoop's Fetcher would, to test the server. Discards the data. */
final class FetchProbe {
  private static final int TOO_MANY_REQUESTS = 429;
  private static final int ID_BYTES_MAX = 1000;

  private final JobConf conf;
  private final ShuffleTls tls;
  private final SecretKey secret;
  private final int partition;
  private final int connectMs;
  private final int readMs;

  /** {@code tls} is null for plain HTTP. */
  FetchProbe(Context<?, ?> context, ShuffleTls tls) {
    this.tls = tls;
    conf = context.getJobConf();
    secret = context.getReduceTask().getShuffleSecret();
    partition = context.getReduceId().getTaskID().getId();
    connectMs = Math.min(
        FetchFailures.CONNECT_TRY_MS, conf.getInt(MRJobConfig.SHUFFLE_CONNECT_TIMEOUT, 180_000));
    readMs = conf.getInt(MRJobConfig.SHUFFLE_READ_TIMEOUT, 180_000);
  }

  /** Unless {@code whole} is set, the probe ends after the map output's header. */
  Outcome run(String host, TaskAttemptID attempt, boolean whole) {
    Outcome onFailure = Outcome.UNREACHABLE;
    HttpURLConnection connection = null;
    try {
      URL url = URI.create((tls == null ? "http://" : "https://") + host + "/mapOutput?job="
          + attempt.getJobID() + "&reduce=" + partition + "&map=" + attempt).toURL();
      String hash = SecureShuffleUtils.hashFromString(SecureShuffleUtils.buildMsgFrom(url), secret);
      connection = (HttpURLConnection) url.openConnection();
      connect(connection, hash);

      onFailure = Outcome.REJECTED;
      int status = connection.getResponseCode();
      String replyHash = connection.getHeaderField(SecureShuffleUtils.HTTP_HEADER_REPLY_URL_HASH);
      if (status != HttpURLConnection.HTTP_OK || replyHash == null) {
        return status == TOO_MANY_REQUESTS ? Outcome.BUSY : Outcome.REJECTED;
      }
      SecureShuffleUtils.verifyReply(replyHash, hash, secret);

      onFailure = Outcome.BROKEN;
      return readBody(new DataInputStream(connection.getInputStream()), attempt, whole);
    } catch (ConnectException e) {
      return Outcome.REFUSED;
    } catch (SocketTimeoutException e) {
      return onFailure == Outcome.REJECTED ? Outcome.SILENT : onFailure;
    } catch (IOException e) {
      return onFailure;
    } finally {
      if (connection != null) {
        connection.disconnect();
      }
    }
  }

  private void connect(HttpURLConnection connection, String hash) throws IOException {
    if (tls != null) {
      tls.configure(connection);
    }
    connection.addRequestProperty(SecureShuffleUtils.HTTP_HEADER_URL_HASH, hash);
    connection.addRequestProperty(
        ShuffleHeader.HTTP_HEADER_NAME, ShuffleHeader.DEFAULT_HTTP_HEADER_NAME);
    connection.addRequestProperty(
        ShuffleHeader.HTTP_HEADER_VERSION, ShuffleHeader.DEFAULT_HTTP_HEADER_VERSION);
    connection.setConnectTimeout(connectMs);
    connection.setReadTimeout(readMs);
    connection.connect();
  }

  /** Parses the header by hand, because ShuffleHeader's fields are package-private. */
  private Outcome readBody(DataInputStream body, TaskAttemptID attempt, boolean whole)
      throws IOException {
    try {
      if (!WritableUtils.readStringSafely(body, ID_BYTES_MAX).equals(attempt.toString())) {
        return Outcome.BROKEN;
      }
    } catch (IllegalArgumentException idTooLong) {
      return Outcome.BROKEN;
    }
    long storedBytes = WritableUtils.readVLong(body);
    long rawBytes = WritableUtils.readVLong(body);
    if (storedBytes < 0 || rawBytes < 0 || WritableUtils.readVInt(body) != partition) {
      return Outcome.BROKEN;
    }
    if (whole) {
      Segments.copy(CryptoUtils.wrapIfNecessary(conf, body, storedBytes),
          storedBytes - CryptoUtils.cryptoPadding(conf),
          new IOUtils.NullOutputStream(), conf, Reporter.NULL);
    }
    return Outcome.SERVED;
  }
}
