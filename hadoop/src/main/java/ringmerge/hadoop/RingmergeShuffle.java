package ringmerge.hadoop;

import java.io.IOException;
import java.io.UncheckedIOException;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin;
import org.apache.hadoop.mapred.TaskStatus;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The class to name in {@code mapreduce.job.reduce.shuffle.consumer.plugin.class}.
 *
 * <p>A task that the engine cannot serve goes to Hadoop's own shuffle: in {@link #init} if that is
 * known from the start, and otherwise through {@link Failover} when the engine fails.
 */
public final class RingmergeShuffle<K, V> implements ShuffleConsumerPlugin<K, V> {
  private static final Logger LOG = LoggerFactory.getLogger(RingmergeShuffle.class);

  private Context<K, V> context;
  private StockShuffle<K, V> stock;
  private EngineSettings settings;
  /** If the task is delegated from the start, engine and ours are null and reason says why. */
  private NativeShuffle engine;
  private Failover ours;
  private String reason;

  @Override
  public void init(Context<K, V> context) {
    this.context = context;
    TaskCounters counters = new TaskCounters(context);
    stock = new StockShuffle<>(context, counters);
    try {
      settings = new EngineSettings(context);
      engine = new NativeShuffle(context, settings, counters);
      ours = new Failover(engine, stock, settings);
      LOG.info("ringmerge runs this shuffle: {}", settings);
    } catch (DelegateException e) {
      reason = e.getMessage();
      LOG.warn("ringmerge delegates to the stock shuffle: {}", reason);
    } catch (RuntimeException | LinkageError e) {
      reason = e.toString();
      LOG.warn("ringmerge delegates to the stock shuffle: {}", reason, e);
    }
  }

  @Override
  public RawKeyValueIterator run() throws IOException, InterruptedException {
    return ours != null ? ours.run() : stock.run();
  }

  @Override
  public void close() {
    if (stock == null) {
      return;
    }
    try {
      if (ours != null) {
        ours.finish();
        reason = ours.reason();
      }
      report();
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    } finally {
      stock.close();
      if (settings != null) {
        settings.close();
      }
    }
  }

  private void report() {
    LOG.info("ringmerge summary: {}; {}", engine == null ? "no engine ran" : engine.summary(),
        reason == null ? "not delegated" : "delegated: " + reason);
    // Put the reason in the attempt's status, which the job history keeps. Use the reduce phase's
    // part of the status, which the reducer cannot overwrite.
    if (reason != null && context.getStatus().getPhase() == TaskStatus.Phase.REDUCE) {
      context.getReduceTask().getProgress().phase()
          .setStatus("reduce; ringmerge delegated: " + reason);
    }
  }
}
