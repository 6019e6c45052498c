package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.mapred.Counters.Counter;
import org.apache.hadoop.mapred.MapOutputCollector;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The mapper's side of a map's sort. It only serializes; {@link SortThread} does the rest. */
final class NativeCollector<K, V> implements MapOutputCollector<K, V> {
  private static final Logger LOG = LoggerFactory.getLogger(NativeCollector.class);

  SortThread sort;

  private final SortSettings settings;
  private final Reporter reporter;
  private final Counter records;
  private final Counter bytes;
  private BatchWriter<K, V> writer;
  private boolean isFlushed;

  NativeCollector(SortSettings settings) throws DelegateException {
    NativeLibrary.load();
    this.settings = settings;
    reporter = settings.context.getReporter();
    records = reporter.getCounter(TaskCounter.MAP_OUTPUT_RECORDS);
    bytes = reporter.getCounter(TaskCounter.MAP_OUTPUT_BYTES);
  }

  @Override
  public void init(Context context) throws IOException, ClassNotFoundException {
    writer = new BatchWriter<>(settings, full -> {
      Batch empty = sort.add(full);
      return empty != null ? empty : writer.newBatch();
    });
    sort = new SortThread(settings);
    TaskWatch.start(sort, settings.budget, TaskKind.MAP);
    TaskCounters.countNativeMap(context.getJobConf(), reporter);
    LOG.info("ringmerge sorts this map's output: {}", settings);
  }

  @Override
  public synchronized void collect(K key, V value, int partition) throws IOException {
    reporter.progress();
    if (partition < 0 || partition >= settings.partitions) {
      throw new IOException("Illegal partition for " + key + " (" + partition + ")");
    }
    bytes.increment(writer.write(key, value, partition));
    records.increment(1);
  }

  /** Hadoop calls this again if it has failed, and then does not call {@link #close}. */
  @Override
  public synchronized void flush() throws IOException {
    if (isFlushed) {
      return;
    }
    isFlushed = true;
    try {
      writer.flush();
      sort.finish();
    } finally {
      close();
    }
  }

  @Override
  public void close() throws IOException {
    sort.stop("the collector has been closed");
  }
}
