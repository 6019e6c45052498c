package ringmerge.hadoop;

import java.io.IOException;
import java.io.UncheckedIOException;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin;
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

  private StockShuffle<K, V> stock;
  /** Null if the task is delegated from the start. */
  private Failover ours;

  @Override
  public void init(Context<K, V> context) {
    TaskCounters counters = new TaskCounters(context);
    stock = new StockShuffle<>(context, counters);
    try {
      EngineSettings settings = new EngineSettings(context);
      ours = new Failover(new NativeShuffle(context, settings, counters), stock, settings);
      LOG.info("ringmerge runs this shuffle: {}", settings);
    } catch (DelegateException e) {
      LOG.warn("ringmerge delegates to the stock shuffle: {}", e.getMessage());
    } catch (RuntimeException | LinkageError e) {
      LOG.warn("ringmerge delegates to the stock shuffle: {}", e.toString(), e);
    }
  }

  @Override
  public RawKeyValueIterator run() throws IOException, InterruptedException {
    return ours != null ? ours.run() : stock.run();
  }

  @Override
  public void close() {
    try {
      if (ours != null) {
        ours.finish();
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    } finally {
      if (stock != null) {
        stock.close();
      }
    }
  }
}
