package ringmerge.hadoop;

import java.io.BufferedOutputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.LocalDirAllocator;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.io.WritableUtils;
import org.apache.hadoop.mapred.Counters.Counter;
import org.apache.hadoop.mapred.IndexRecord;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.MapOutputCollector.Context;
import org.apache.hadoop.mapred.MapOutputFile;
import org.apache.hadoop.mapred.MapTask;
import org.apache.hadoop.mapred.Merger;
import org.apache.hadoop.mapred.Merger.Segment;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.SpillRecord;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.TaskType;
import org.apache.hadoop.util.Progress;

/**
 * Writes a map's file.out and its index.
 *
 * <p>Usually the engine holds every record. Records that it cannot hold are spilled by this class
 * in Hadoop's format, and Hadoop's Merger then merges those spills into the output.
 */
final class MapOutput {
  /** Group-readable, so that the NodeManager can serve the output. */
  private static final FsPermission FOR_SHUFFLE = new FsPermission((short) 0640);
  private static final long UNKNOWN_SIZE = LocalDirAllocator.SIZE_UNKNOWN;

  /** Writes one partition's records. It is called for each partition, in ascending order. */
  private interface Partitions {
    void write(int partition, OutputStream out) throws IOException;
  }

  private final SortSettings settings;
  private final Context context;
  private final JobConf conf;
  private final FileSystem disk;
  private final MapOutputFile paths;
  private final Counter spilledRecords;
  private final Map<Integer, List<Segment<Object, Object>>> spilled = new HashMap<>();
  private final List<Path> spillFiles = new ArrayList<>();
  /** Null until a large record has been spilled. */
  private SegmentWriter largeRecords;
  private Path largeRecordsFile;
  private int spilledSegments;

  MapOutput(SortSettings settings) throws IOException {
    this.settings = settings;
    context = settings.context;
    conf = context.getJobConf();
    disk = FileSystem.getLocal(conf).getRaw();
    paths = context.getMapTask().getMapOutputFile();
    spilledRecords = context.getReporter().getCounter(TaskCounter.SPILLED_RECORDS);
  }

  int spilledSegments() {
    return spilledSegments;
  }

  /** Spills the large record at a batch's end, as a segment of its own. */
  synchronized void spillLargeRecord(Batch batch) throws IOException {
    if (largeRecords == null) {
      largeRecordsFile = newSpillFile();
      largeRecords = new SegmentWriter(settings, disk.create(largeRecordsFile));
    }
    addSegment(batch.partitionOf(batch.length), largeRecordsFile,
        largeRecords.write(out -> batch.writeRecord(batch.length, new DataOutputStream(out))));
    spilledRecords.increment(1);
  }

  void spill(SortedRecords records) throws IOException {
    Path file = newSpillFile();
    try (SegmentWriter writer = new SegmentWriter(settings, disk.create(file))) {
      while (records.nextPartition()) {
        addSegment(records.partition(), file, writer.write(records::copyTo));
      }
    }
  }

  private synchronized Path newSpillFile() throws IOException {
    spillFiles.add(paths.getSpillFileForWrite(spillFiles.size(), UNKNOWN_SIZE));
    return spillFiles.get(spillFiles.size() - 1);
  }

  private void addSegment(int partition, Path file, IndexRecord place) throws IOException {
    spilledSegments++;
    spilled.computeIfAbsent(partition, none -> new ArrayList<>()).add(new Segment<>(
        conf, disk, file, place.startOffset, place.partLength, settings.codec, true));
  }

  /**
   * Writes the output from {@code records} and all earlier spills. {@code leastBytes} is a lower
   * bound on the uncompressed size of {@code records}.
   */
  void write(SortedRecords records, long leastBytes) throws IOException {
    if (spilled.isEmpty()) {
      records.nextPartition();
      writeFiles(settings.codec == null ? leastBytes : UNKNOWN_SIZE, (partition, out) -> {
        if (records.partition() == partition) {
          records.copyTo(out);
          records.nextPartition();
        }
      });
      return;
    }
    spill(records);
    if (largeRecords != null) {
      largeRecords.close();
    }
    writeFiles(UNKNOWN_SIZE, this::mergeSpills);
  }

  private void writeFiles(long sizeBytes, Partitions partitions) throws IOException {
    Path file = paths.getOutputFileForWrite(sizeBytes);
    SpillRecord index = new SpillRecord(settings.partitions);
    Progress sortPhase = context.getMapTask().getSortPhase();
    try (SegmentWriter writer = new SegmentWriter(settings, disk.create(file))) {
      for (int i = 0; i < settings.partitions; i++) {
        int partition = i;
        index.putIndex(writer.write(out -> partitions.write(partition, out)), partition);
        sortPhase.set((float) partition / settings.partitions);
        context.getReporter().progress();
      }
    }
    Path indexFile = paths.getOutputIndexFileForWrite(
        (long) settings.partitions * MapTask.MAP_OUTPUT_INDEX_RECORD_LENGTH);
    index.writeToFile(indexFile, conf);
    if (!FOR_SHUFFLE.equals(FOR_SHUFFLE.applyUMask(FsPermission.getUMask(conf)))) {
      disk.setPermission(file, FOR_SHUFFLE);
      disk.setPermission(indexFile, FOR_SHUFFLE);
    }
    context.getReporter().getCounter(TaskCounter.MAP_OUTPUT_MATERIALIZED_BYTES)
        .increment(disk.getFileStatus(file).getLen());
    sortPhase.complete();
  }

  @SuppressWarnings("unchecked")
  private void mergeSpills(int partition, OutputStream segment) throws IOException {
    List<Segment<Object, Object>> segments = spilled.remove(partition);
    if (segments == null) {
      return;
    }
    int factor = conf.getInt(MRJobConfig.IO_SORT_FACTOR, 10);
    RawKeyValueIterator merged = Merger.merge(conf, disk,
        (Class<Object>) conf.getMapOutputKeyClass(), (Class<Object>) conf.getMapOutputValueClass(),
        settings.codec, segments, factor, new Path(context.getMapTask().getTaskID().toString()),
        conf.getOutputKeyComparator(), context.getReporter(), segments.size() > factor, null,
        spilledRecords, new Progress(), TaskType.MAP);
    try {
      DataOutputStream out = new DataOutputStream(new BufferedOutputStream(segment));
      while (merged.next()) {
        DataInputBuffer key = merged.getKey();
        DataInputBuffer value = merged.getValue();
        int keyBytes = key.getLength() - key.getPosition();
        int valueBytes = value.getLength() - value.getPosition();
        WritableUtils.writeVInt(out, keyBytes);
        WritableUtils.writeVInt(out, valueBytes);
        out.write(key.getData(), key.getPosition(), keyBytes);
        out.write(value.getData(), value.getPosition(), valueBytes);
        spilledRecords.increment(1);
        context.getReporter().progress();
      }
      out.flush();
    } finally {
      merged.close();
    }
  }

  synchronized void deleteSpills() throws IOException {
    IOUtils.closeStream(largeRecords);
    while (!spillFiles.isEmpty()) {
      disk.delete(spillFiles.remove(spillFiles.size() - 1), false);
    }
  }
}
