package ringmerge.hadoop;

import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.PriorityQueue;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.DataInputBuffer;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.mapred.IFile;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.util.Progress;

/** Merges IFiles by the job's comparator. Unlike in Hadoop's Merger, an earlier file wins a tie. */
final class StableMerge implements RawKeyValueIterator {
  /** A file and its next key. That key's value is still unread. */
  private final class Input implements Comparable<Input> {
    final int rank = inputs.size();
    final DataInputBuffer key = new DataInputBuffer();
    final IFile.Reader<?, ?> reader;

    Input(IFile.Reader<?, ?> reader) {
      this.reader = reader;
    }

    @Override
    public int compareTo(Input other) {
      if (rank > other.rank) {
        return -other.compareTo(this);
      }
      return comparator.compare(key.getData(), 0, key.getLength(),
          other.key.getData(), 0, other.key.getLength()) <= 0 ? -1 : 1;
    }
  }

  private final JobComparator comparator;
  private final List<Input> inputs = new ArrayList<>();
  private final PriorityQueue<Input> waiting = new PriorityQueue<>();
  private final DataInputBuffer value = new DataInputBuffer();
  private final Progress progress = new Progress();
  private long totalBytes;
  private long readBytes;
  private Input current;
  private boolean repeats;

  StableMerge(Context<?, ?> context, List<File> files) throws IOException {
    JobConf conf = context.getJobConf();
    comparator = new JobComparator(conf.getOutputKeyComparator(), context.getReporter());
    value.reset(new byte[0], 0);
    FileSystem disk = FileSystem.getLocal(conf).getRaw();
    try {
      for (File file : files) {
        totalBytes += file.length();
        Input input = new Input(new IFile.Reader<>(conf,
            CryptoUtils.wrapIfNecessary(conf, disk.open(new Path(file.toURI()))),
            file.length() - CryptoUtils.cryptoPadding(conf), context.getCodec(),
            context.getSpilledRecordsCounter()));
        inputs.add(input);
        advance(input);
      }
    } catch (IOException e) {
      close();
      throw e;
    }
  }

  /** Makes the next call of {@link #next} return the current record again. */
  void repeat() {
    repeats = true;
  }

  @Override
  public boolean next() throws IOException {
    if (repeats) {
      repeats = false;
      return true;
    }
    if (current != null) {
      advance(current);
    }
    current = waiting.poll();
    if (current == null) {
      progress.set(1);
      close();
      return false;
    }
    readBytes -= current.reader.getPosition();
    current.reader.nextRawValue(value);
    readBytes += current.reader.getPosition();
    progress.set((float) readBytes / totalBytes);
    return true;
  }

  private void advance(Input input) throws IOException {
    readBytes -= input.reader.getPosition();
    if (input.reader.nextRawKey(input.key)) {
      waiting.add(input);
    }
    readBytes += input.reader.getPosition();
  }

  @Override
  public DataInputBuffer getKey() {
    return current.key;
  }

  @Override
  public DataInputBuffer getValue() {
    return value;
  }

  @Override
  public Progress getProgress() {
    return progress;
  }

  @Override
  public void close() {
    inputs.forEach(input -> IOUtils.closeStream(input.reader::close));
    inputs.clear();
  }
}
