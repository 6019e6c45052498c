package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.mapred.MapOutputCollector;
import org.apache.hadoop.mapred.MapTask;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The class to name in {@code mapreduce.job.map.output.collector.class}.
 *
 * <p>A map that the engine cannot serve goes to Hadoop's own collector, in {@link #init}.
 */
public final class RingmergeCollector<K, V> implements MapOutputCollector<K, V> {
  private static final Logger LOG = LoggerFactory.getLogger(RingmergeCollector.class);

  private MapOutputCollector<K, V> collector;

  @Override
  public void init(Context context) throws IOException, ClassNotFoundException {
    try {
      collector = new NativeCollector<>(new SortSettings(context));
      collector.init(context);
      return;
    } catch (DelegateException e) {
      LOG.warn("ringmerge delegates to the stock collector: {}", e.getMessage());
    } catch (IOException | RuntimeException | LinkageError e) {
      LOG.warn("ringmerge delegates to the stock collector: {}", e.toString(), e);
    }
    collector = new MapTask.MapOutputBuffer<>();
    collector.init(context);
  }

  @Override
  public void collect(K key, V value, int partition) throws IOException, InterruptedException {
    collector.collect(key, value, partition);
  }

  @Override
  public void flush() throws IOException, InterruptedException, ClassNotFoundException {
    collector.flush();
  }

  @Override
  public void close() throws IOException, InterruptedException {
    collector.close();
  }
}
