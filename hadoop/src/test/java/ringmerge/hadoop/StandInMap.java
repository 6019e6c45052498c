package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static ringmerge.hadoop.BatchIteratorTest.unread;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import org.apache.commons.lang3.reflect.FieldUtils;
import org.apache.hadoop.fs.FSDataInputStream;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.io.compress.CompressionCodec;
import org.apache.hadoop.io.compress.DefaultCodec;
import org.apache.hadoop.mapred.IFile;
import org.apache.hadoop.mapred.IndexRecord;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.MapOutputCollector;
import org.apache.hadoop.mapred.MapTask;
import org.apache.hadoop.mapred.SpillRecord;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.split.JobSplit;
import org.apache.hadoop.util.ReflectionUtils;

/** Plays the map task around a collector, and reads its output with Hadoop's own reader. */
final class StandInMap {
  final MapOutputCollector.Context context;
  final Path dir;

  private final JobConf conf;
  private final MapTask task;

  StandInMap(JobConf job, Path parent, int attempt) throws Exception {
    dir = Files.createTempDirectory(parent, "map");
    conf = new JobConf(job);
    conf.set(MRConfig.LOCAL_DIR, dir.toString());
    task = new MapTask("", TaskAttemptID.forName("attempt_1_0001_m_000000_" + attempt), 0,
        new JobSplit.TaskSplitIndex(), 1);
    task.setConf(conf);
    FieldUtils.writeField(task, "sortPhase", task.getProgress().addPhase("sort"), true);
    context = new MapOutputCollector.Context(
        task, conf, task.new TaskReporter(task.getProgress(), null));
  }

  long counter(TaskCounter name) {
    return context.getReporter().getCounter(name).getValue();
  }

  /** Each record as its partition, key and value. Fails unless the output is in order. */
  List<String> records() throws IOException {
    assertEquals(1, task.getSortPhase().get());
    SpillRecord index = new SpillRecord(task.getMapOutputFile().getOutputIndexFile(), conf);
    assertEquals(conf.getNumReduceTasks(), index.size());
    List<String> records = new ArrayList<>();
    long end = 0;
    for (int partition = 0; partition < index.size(); partition++) {
      IndexRecord segment = index.getIndex(partition);
      assertEquals(end, segment.startOffset);
      end += segment.partLength;
      read(partition, segment, records);
    }
    assertEquals(end, counter(TaskCounter.MAP_OUTPUT_MATERIALIZED_BYTES));
    return records;
  }

  private void read(int partition, IndexRecord segment, List<String> records) throws IOException {
    CompressionCodec codec = conf.getCompressMapOutput()
        ? ReflectionUtils.newInstance(conf.getMapOutputCompressorClass(DefaultCodec.class), conf)
        : null;
    FSDataInputStream file =
        FileSystem.getLocal(conf).getRaw().open(task.getMapOutputFile().getOutputFile());
    file.seek(segment.startOffset);
    int padding = CryptoUtils.cryptoPadding(conf);
    IFile.Reader<?, ?> reader = new IFile.Reader<>(conf, CryptoUtils.wrapIfNecessary(conf, file),
        segment.partLength - padding, codec, null);
    RawComparator<?> order = conf.getOutputKeyComparator();
    DataInputBuffer key = new DataInputBuffer();
    DataInputBuffer value = new DataInputBuffer();
    value.reset(new byte[0], 0);
    for (byte[] last = null; reader.nextRawKey(key); last = unread(key)) {
      reader.nextRawValue(value);
      assertTrue(last == null
          || order.compare(last, 0, last.length, key.getData(), 0, key.getLength()) <= 0);
      records.add(partition + " " + HexFormat.of().formatHex(unread(key)) + " "
          + HexFormat.of().formatHex(unread(value)));
    }
    assertEquals(segment.rawLength - padding, reader.bytesRead);
    reader.close();
  }
}
