package ringmerge.rig;

import java.io.IOException;
import java.nio.file.Path;
import java.util.Arrays;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.DataOutputBuffer;
import org.apache.hadoop.io.RawComparator;
import org.apache.hadoop.io.Writable;
import org.apache.hadoop.mapred.IFile;
import org.apache.hadoop.mapred.IndexRecord;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.SpillRecord;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.util.IndexedSortable;
import org.apache.hadoop.util.QuickSort;

/** Collects one map's records, then sorts them and writes a file.out of one partition. */
public final class MapOutputWriter implements IndexedSortable {
  private final JobConf conf;
  private final RawComparator<?> comparator;
  private final DataOutputBuffer data = new DataOutputBuffer();
  /** Three offsets into data for each record: key start, value start, end. */
  private int[] bounds = new int[48];
  private int records;

  public MapOutputWriter(JobConf conf) {
    this.conf = conf;
    comparator = conf.getOutputKeyComparator();
  }

  /** Copies a record in. */
  public void add(Writable key, Writable value) throws IOException {
    int at = 3 * records++;
    if (at == bounds.length) {
      bounds = Arrays.copyOf(bounds, 2 * at);
    }
    bounds[at] = data.getLength();
    key.write(data);
    bounds[at + 1] = data.getLength();
    value.write(data);
    bounds[at + 2] = data.getLength();
  }

  int bytes() {
    return data.getLength();
  }

  /** Writes the file and its index. */
  @SuppressWarnings({"unchecked", "rawtypes"})
  public void write(Path file) throws IOException {
    if (records > 1) {
      new QuickSort().sort(this, 0, records);
    }
    org.apache.hadoop.fs.Path path = JobDirectory.hadoopPath(file);
    SpillRecord index = new SpillRecord(1);
    try (FSDataOutputStream out = CryptoUtils.wrapIfNecessary(
        conf, FileSystem.getLocal(conf).getRaw().create(path, true, 1 << 17))) {
      IFile.Writer writer = new IFile.Writer(conf, out, conf.getMapOutputKeyClass(),
          conf.getMapOutputValueClass(), JobDirectory.codec(conf), null);
      DataInputBuffer key = new DataInputBuffer();
      DataInputBuffer value = new DataInputBuffer();
      for (int at = 0; at < 3 * records; at += 3) {
        key.reset(data.getData(), bounds[at], bounds[at + 1] - bounds[at]);
        value.reset(data.getData(), bounds[at + 1], bounds[at + 2] - bounds[at + 1]);
        writer.append(key, value);
      }
      writer.close();
      int prefixBytes = CryptoUtils.cryptoPadding(conf);
      index.putIndex(new IndexRecord(
          0, writer.getRawLength() + prefixBytes, writer.getCompressedLength() + prefixBytes), 0);
    }
    index.writeToFile(path.suffix(".index"), conf);
  }

  @Override
  public int compare(int i, int j) {
    byte[] all = data.getData();
    int a = bounds[3 * i];
    int b = bounds[3 * j];
    return comparator.compare(all, a, bounds[3 * i + 1] - a, all, b, bounds[3 * j + 1] - b);
  }

  @Override
  public void swap(int i, int j) {
    for (int field = 0; field < 3; field++) {
      int kept = bounds[3 * i + field];
      bounds[3 * i + field] = bounds[3 * j + field];
      bounds[3 * j + field] = kept;
    }
  }
}
