package ringmerge.hadoop;

import java.io.Closeable;
import java.io.IOException;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.mapred.Counters.Counter;
import org.apache.hadoop.mapred.MapOutputCollector.Context;
import org.apache.hadoop.mapred.Task.CombinerRunner;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.util.Time;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Takes a map's batches through the engine and the combiner, and writes the map's output.
 *
 * <pre>
 * batches ─► fresh ─► combiner ─► kept ─► (combiner ─► fresh) ─► file.out
 *               without a combiner, batches go to kept
 * </pre>
 *
 * <p>The combiner runs when the stock collector would run it: after each sort buffer's worth of
 * records, and once more at the end if it has run at least combine.minspills times. Its output is
 * sorted again, which is cheap for the engine.
 */
final class MapSort<K, V> implements Closeable {
  private static final Logger LOG = LoggerFactory.getLogger(MapSort.class);
  /** The stock collector's metadata for each record, which also takes space in its buffer. */
  private static final int STOCK_RECORD_BYTES = 16;
  private static final long DISK_CHECK_BYTES = 16 << 20;

  /** One of the two sorts, with the records and bytes added since it was last read. */
  private final class Slot {
    final int number;
    long records;
    long bytes;

    Slot(int number) {
      this.number = number;
    }

    void add(Batch batch) throws IOException {
      if (batch.records > 0) {
        sorts.add(number, batch);
      }
      records += batch.records;
      bytes += batch.length - (long) Batch.HEAD_BYTES * batch.records;
      if (batch.endsWithLargeRecord) {
        output.spillLargeRecord(batch);
      }
      context.getReporter().progress();
    }

    long stockBytes() {
      return bytes + STOCK_RECORD_BYTES * records;
    }

    SortedRecords read() {
      records = bytes = 0;
      return new SortedRecords(sorts, number, buffer, context.getReporter());
    }
  }

  private final SortSettings settings;
  private final Context context;
  private final MapOutput output;
  /** Null unless the job has a combiner. */
  private final CombinerRunner<K, V> combiner;
  /** Null if the sorts are in the heap. */
  private final SortEngine engine;
  private final Sorts sorts;
  private final long spillBytes;
  private final Slot fresh = new Slot(0);
  private final Slot kept = new Slot(1);
  private final byte[] buffer = new byte[SortedRecords.BUFFER_BYTES];
  private boolean isOrderConfirmed;
  private boolean isFinished;
  private int combines;
  private long diskCheckedAtBytes;

  MapSort(SortSettings settings, boolean startsEngine) throws IOException, ClassNotFoundException {
    this.settings = settings;
    context = settings.context;
    output = new MapOutput(settings);
    combiner = CombinerRunner.create(context.getJobConf(), context.getMapTask().getTaskID(),
        counter(TaskCounter.COMBINE_INPUT_RECORDS), context.getReporter(), null);
    engine = startsEngine ? startEngine() : null;
    sorts = engine != null ? engine : new HeapSorts(settings.newJobComparator());
    // In the heap, two sorts and a sorted copy must together fit in the stock buffer's size.
    spillBytes = engine != null ? settings.spillBytes : settings.spillBytes / 3;
    isOrderConfirmed = engine == null || settings.order.basis != KeyOrder.Basis.KNOWN;
  }

  private SortEngine startEngine() {
    try {
      return new SortEngine(settings);
    } catch (IOException | DelegateException e) {
      LOG.warn("ringmerge sorts this map's output in Java: {}", e.getMessage());
      return null;
    }
  }

  void add(Batch batch) throws IOException, InterruptedException, ClassNotFoundException {
    if (!isOrderConfirmed) {
      confirmOrder(batch);
    }
    (combiner == null ? kept : fresh).add(batch);
    if (fresh.stockBytes() >= spillBytes) {
      combineFresh();
    }
    if (engine == null ? kept.stockBytes() >= spillBytes : isDiskShort()) {
      spillKept();
    }
  }

  /**
   * Whether the records would take over a quarter of the free disk. Scratch is not compressed, so
   * it could fill a disk that has room for the job's compressed spills.
   */
  private boolean isDiskShort() {
    if (Math.abs(kept.bytes - diskCheckedAtBytes) < DISK_CHECK_BYTES) {
      return false;
    }
    diskCheckedAtBytes = kept.bytes;
    return kept.bytes > settings.freeDiskBytes() / 4;
  }

  /**
   * Sorts the first batch in the engine, and checks the result with the job's comparator. If they
   * disagree, as they might in another release of a known program, switches to that comparator.
   */
  private void confirmOrder(Batch batch) throws IOException {
    isOrderConfirmed = true;
    try {
      engine.add(fresh.number, batch);
      SortedRecords records = fresh.read();
      while (records.nextPartition()) {
        OrderCheck check = new OrderCheck(context.getJobConf().getOutputKeyComparator(), false);
        while (records.next()) {
          DataInputBuffer key = records.getKey();
          check.accept(key.getData(), key.getPosition(), key.getLength() - key.getPosition());
        }
      }
    } catch (IOException e) {
      LOG.warn("ringmerge sorts with the job's comparator: {}", e.getMessage());
      settings.comparator = settings.newJobComparator();
      engine.restart();
    }
  }

  private void combineFresh() throws IOException, InterruptedException, ClassNotFoundException {
    if (fresh.records > 0) {
      combines++;
      combine(fresh, kept);
    }
  }

  private void combine(Slot from, Slot into)
      throws IOException, InterruptedException, ClassNotFoundException {
    BatchWriter<K, V> writer = new BatchWriter<>(settings, full -> {
      into.add(full);
      full.clear();
      return full;
    });
    Counter emitted = counter(TaskCounter.COMBINE_OUTPUT_RECORDS);
    SortedRecords records = from.read();
    while (records.nextPartition()) {
      int partition = records.partition();
      combiner.combine(records, (key, value) -> {
        // A Streaming combiner emits from a thread of its own.
        synchronized (writer) {
          writer.write(key, value, partition);
          emitted.increment(1);
        }
      });
    }
    synchronized (writer) {
      writer.flush();
    }
  }

  private void spillKept() throws IOException {
    if (kept.records > 0) {
      counter(TaskCounter.SPILLED_RECORDS).increment(kept.records);
      output.spill(kept.read());
    }
  }

  /** Spills the engine's records, and restarts it with the minimum memory budget. */
  void shrink(String why) throws IOException, InterruptedException, ClassNotFoundException {
    if (engine != null && !isFinished && settings.memoryBytes > MemoryBudget.SMALLEST) {
      LOG.warn("ringmerge spills and lowers its budget to 16 MiB: {}", why);
      combineFresh();
      spillKept();
      settings.memoryBytes = MemoryBudget.SMALLEST;
      engine.restart();
    }
  }

  void finish() throws IOException, InterruptedException, ClassNotFoundException {
    isFinished = true;
    final long startedMs = Time.monotonicNow();
    combineFresh();
    Slot last = kept;
    if (combines >= settings.spillsForFinalCombine) {
      combine(kept, fresh);
      last = fresh;
    }
    counter(TaskCounter.SPILLED_RECORDS).increment(last.records);
    // In an IFile, each record also has two length fields of at least one byte each.
    long leastBytes = last.bytes + 2 * last.records;
    output.write(last.read(), leastBytes);
    close();
    String summary = "sorted in Java, without the engine";
    if (engine != null) {
      counter(TaskCounter.SPILLED_RECORDS).increment(engine.spilledRecords);
      summary = "spilled " + Timeline.size(engine.scratchBytesWritten) + " to scratch; peak memory "
          + Timeline.size(engine.peakMemoryBytes)
          + (engine.fallbacks.isEmpty() ? "" : "; " + engine.fallbacks);
    }
    if (combines > 0) {
      summary += "; combiner runs: " + combines;
    }
    if (output.spilledSegments() > 0) {
      summary += "; segments spilled in Hadoop's format: " + output.spilledSegments();
    }
    LOG.info("ringmerge summary: {} records; sort ended {} ms after the mapper; {}",
        counter(TaskCounter.MAP_OUTPUT_RECORDS).getValue(), Time.monotonicNow() - startedMs,
        summary);
  }

  /** Frees the engine and deletes the spills. Any thread may call this. */
  @Override
  public void close() throws IOException {
    try {
      if (engine != null) {
        engine.close();
      }
    } finally {
      output.deleteSpills();
    }
  }

  private Counter counter(TaskCounter name) {
    return context.getReporter().getCounter(name);
  }
}
