package ringmerge.hadoop;

import java.io.IOException;
import java.io.InterruptedIOException;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.util.Progress;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Iterates over the engine's records and, if the engine fails, continues from the stock shuffle.
 *
 * <p>Invariant: the reducer gets each record once and in order, or the attempt fails. Every engine
 * failure is delegated, except for bad data and interrupts.
 */
final class Failover implements RawKeyValueIterator {
  private static final Logger LOG = LoggerFactory.getLogger(Failover.class);

  private final NativeShuffle ours;
  private final StockShuffle<?, ?> stock;
  private final EngineSettings settings;
  /** Null before {@link #run} and after {@link #close}. */
  private RawKeyValueIterator records;
  /** The error that failed the attempt. It is rethrown, since a reducer may catch it and go on. */
  private IOException failure;
  /** Why the stock shuffle has taken over, if it has. */
  private String reason;

  Failover(NativeShuffle ours, StockShuffle<?, ?> stock, EngineSettings settings) {
    this.ours = ours;
    this.stock = stock;
    this.settings = settings;
  }

  RawKeyValueIterator run() throws IOException, InterruptedException {
    try {
      records = ours.run();
    } catch (IOException | DelegateException | RuntimeException | LinkageError e) {
      records = delegate(e);
    }
    return this;
  }

  @Override
  public boolean next() throws IOException {
    if (failure != null) {
      throw failure;
    }
    if (records != ours.records) {
      return records.next();
    }
    try {
      return ours.records.next();
    } catch (IOException | RuntimeException | LinkageError e) {
      delegateInMidStream(e);
      return records.next();
    }
  }

  private void delegateInMidStream(Throwable cause) throws IOException {
    try {
      records = delegate(cause);
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      failure = new InterruptedIOException("interrupted during the shuffle");
      throw failure;
    } catch (IOException e) {
      failure = e;
      throw e;
    } catch (RuntimeException | LinkageError e) {
      failure = new IOException(e + settings.nextAttempt, e);
      throw failure;
    }
  }

  private RawKeyValueIterator delegate(Throwable cause) throws IOException, InterruptedException {
    ours.close();
    if (Thread.interrupted()) {
      throw new InterruptedException("interrupted during the shuffle");
    }
    reason = cause instanceof IOException || cause instanceof DelegateException
        ? cause.getMessage() : cause.toString();
    if (cause instanceof Engine.DamagedException) {
      throw new IOException(reason, cause);
    }
    if (cause instanceof Engine.UnsortedException) {
      // A Streaming reducer makes its own groups, and may not need its records in order.
      if (settings.order.basis == KeyOrder.Basis.BUILT_IN && !settings.reducesInProcess) {
        throw new IOException(reason + ". The usual cause is a combiner that changes or reorders"
            + " its keys, which leaves the job's result undefined" + settings.nextAttempt, cause);
      }
      if (settings.comparator != null) {
        reason += "; " + settings.comparator.contradiction();
      } else if (settings.order.basis == KeyOrder.Basis.DECLARED) {
        reason += "; check " + settings.order.declaredBy;
      } else if (settings.order.basis == KeyOrder.Basis.KNOWN) {
        reason += "; set " + KeyOrder.DECLARED + "=java";
      }
    }
    Prefix given = ours.records.abandon();
    LOG.warn("ringmerge delegates to the stock shuffle after {} bytes of records: {}",
        given.bytes(), reason);
    try {
      return given.bytes() == 0 ? stock.run() : stock.resumeAfter(ours.resumption(given));
    } catch (IOException e) {
      throw new IOException("ringmerge stopped (" + reason + "), and the stock shuffle could not"
          + " take over: " + e.getMessage() + settings.nextAttempt, e);
    }
  }

  /** Null unless the stock shuffle has taken over. */
  String reason() {
    return reason;
  }

  /** Called once the reducer has returned, and before its output is committed. */
  void finish() throws IOException {
    try {
      // Check a declared order on the unread records too. If one of them sorts before the last
      // record read, a reducer that stopped early has missed it.
      boolean more = settings.order.basis == KeyOrder.Basis.DECLARED;
      while (more && records == ours.records) {
        more = next();
      }
      if (failure != null) {
        throw failure;
      }
    } finally {
      close();
    }
  }

  @Override
  public DataInputBuffer getKey() throws IOException {
    return records.getKey();
  }

  @Override
  public DataInputBuffer getValue() throws IOException {
    return records.getValue();
  }

  @Override
  public Progress getProgress() {
    return records.getProgress();
  }

  @Override
  public void close() throws IOException {
    ours.close();
    RawKeyValueIterator last = records;
    records = null;
    if (last != null) {
      last.close();
    }
  }
}
