package ringmerge.hadoop;

import java.io.IOException;
import java.util.Locale;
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
 * <p>The combiner runs where the stock collector runs it: on each buffer's worth of records, and at
 * the end if those were many. What it emits is sorted again, which costs the engine little.
 */
final class MapSort<K, V> {
  private static final Logger LOG = LoggerFactory.getLogger(MapSort.class);
  /** What the stock collector's buffer holds for a record, besides its key and its value. */
  private static final int STOCK_RECORD_BYTES = 16;
  private static final long DISK_CHECK_BYTES = 16 << 20;

  /** One of the engine's two sorts, and what it has been given since it was last read. */
  private final class Slot {
    final int number;
    long records;
    long bytes;

    Slot(int number) {
      this.number = number;
    }

    void add(Batch batch) throws IOException {
      if (batch.records > 0) {
        engine.add(number, batch);
      }
      records += batch.records;
      bytes += batch.length - (long) Batch.HEAD_BYTES * batch.records;
      if (batch.endsWithLargeRecord) {
        output.spillRecord(batch.bytes, batch.length);
      }
      context.getReporter().progress();
    }

    SortedRecords read() {
      records = bytes = 0;
      return new SortedRecords(engine, number, buffer, context.getReporter());
    }
  }

  private final SortSettings settings;
  private final Context context;
  private final MapOutput output;
  /** Null unless the job has one. */
  private final CombinerRunner<K, V> combiner;
  private final SortEngine engine;
  private final Slot fresh = new Slot(0);
  private final Slot kept = new Slot(1);
  private final byte[] buffer = new byte[SortedRecords.BUFFER_BYTES];
  private boolean isOrderConfirmed;
  private boolean isFinished;
  private int combines;
  private long diskCheckedAtBytes;

  MapSort(SortSettings settings) throws IOException, ClassNotFoundException {
    this.settings = settings;
    context = settings.context;
    isOrderConfirmed = settings.order.basis != KeyOrder.Basis.KNOWN;
    output = new MapOutput(settings);
    combiner = CombinerRunner.create(context.getJobConf(), context.getMapTask().getTaskID(),
        counter(TaskCounter.COMBINE_INPUT_RECORDS), context.getReporter(), null);
    engine = new SortEngine(settings);
  }

  void add(Batch batch) throws IOException, InterruptedException, ClassNotFoundException {
    if (!isOrderConfirmed && batch.records > 1) {
      confirmOrder(batch);
    }
    (combiner == null ? kept : fresh).add(batch);
    if (fresh.bytes + STOCK_RECORD_BYTES * fresh.records >= settings.spillBytes) {
      combineFresh();
    }
    // The engine's scratch is not compressed, so it could fill a disk on which the job fits.
    if (kept.bytes >= diskCheckedAtBytes + DISK_CHECK_BYTES) {
      if (kept.bytes > settings.freeDiskBytes() / 4) {
        spillKept();
      }
      diskCheckedAtBytes = kept.bytes;
    }
  }

  /** Sorts the first batch on trial, in case a known key sorts in another way in this release. */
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
      settings.useJobComparator();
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

  /** Writes out what the engine holds, and goes on in the least memory. */
  void shrink(String why) throws IOException, InterruptedException, ClassNotFoundException {
    if (!isFinished && settings.memoryBytes > MemoryBudget.SMALLEST) {
      LOG.warn("ringmerge goes on in 16 MiB: {}", why);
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
    // Two lengths of a byte are the least that the file has for a record.
    long leastBytes = last.bytes + 2 * last.records;
    output.write(last.read(), leastBytes);
    engine.close();
    counter(TaskCounter.SPILLED_RECORDS).increment(engine.spilledRecords);
    LOG.info(String.format(Locale.ROOT, "ringmerge summary: wrote the output in %.1f s after the"
        + " mapper; spilled %s to scratch; peak memory %s; ran the combiner on %d buffers;"
        + " merged %d segments in Java%s", (Time.monotonicNow() - startedMs) / 1e3,
        Timeline.size(engine.scratchBytesWritten), Timeline.size(engine.peakMemoryBytes), combines,
        output.spilledSegments(), engine.fallbacks.isEmpty() ? "" : "; " + engine.fallbacks));
  }

  /** Frees the engine and deletes the spills. Any thread may call this. */
  void close() throws IOException {
    try {
      engine.close();
    } finally {
      output.deleteSpills();
    }
  }

  private Counter counter(TaskCounter name) {
    return context.getReporter().getCounter(name);
  }
}
