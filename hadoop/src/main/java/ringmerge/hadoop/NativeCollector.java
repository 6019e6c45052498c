package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.mapred.Counters.Counter;
import org.apache.hadoop.mapred.MapOutputCollector;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.security.UserGroupInformation;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * The part of a map's sort that runs on the mapper's thread. It serializes records into batches. A
 * {@link SortThread}, started at the first full batch, sorts them and writes the output.
 */
final class NativeCollector<K, V> implements MapOutputCollector<K, V> {
  private static final Logger LOG = LoggerFactory.getLogger(NativeCollector.class);

  /** Null until the first batch is handed over. A small map never starts the thread. */
  volatile SortThread sort;

  private final SortSettings settings;
  private final Thread task = Thread.currentThread();
  private final UserGroupInformation user = UserGroupInformation.getCurrentUser();
  private final Reporter reporter;
  private final Counter records;
  private final Counter bytes;
  private BatchWriter<K, V> writer;
  private boolean isFlushed;

  NativeCollector(SortSettings settings) throws IOException {
    this.settings = settings;
    reporter = settings.context.getReporter();
    records = reporter.getCounter(TaskCounter.MAP_OUTPUT_RECORDS);
    bytes = reporter.getCounter(TaskCounter.MAP_OUTPUT_BYTES);
  }

  @Override
  public void init(Context context) throws IOException {
    writer = new BatchWriter<>(settings, this::handOn);
    TaskCounters.countNativeMap(context.getJobConf(), reporter);
    LOG.info("ringmerge sorts this map's output: {}", settings);
  }

  private Batch handOn(Batch full) throws IOException {
    try {
      if (sort == null) {
        sort = new SortThread(settings, task, user);
      }
      return sort.add(full);
    } catch (ClassNotFoundException e) {
      throw new IOException("the job's combiner cannot be loaded", e);
    }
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

  /** If a flush throws, Hadoop calls flush again and then skips {@link #close}. */
  @Override
  public synchronized void flush()
      throws IOException, InterruptedException, ClassNotFoundException {
    if (isFlushed) {
      return;
    }
    isFlushed = true;
    if (sort == null && writer.openBatch().length < settings.smallBytes) {
      try (MapSort<K, V> small = new MapSort<>(settings, false)) {
        small.add(writer.openBatch());
        small.finish();
      }
      return;
    }
    try {
      writer.flush();
      sort.finish();
    } finally {
      close();
    }
  }

  @Override
  public void close() throws IOException {
    if (sort != null) {
      sort.stop("the collector has been closed");
    }
  }
}
