package ringmerge.hadoop;

import java.io.BufferedOutputStream;
import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentSkipListMap;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.mapred.IFile;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.RawKeyValueIterator;
import org.apache.hadoop.mapred.Reporter;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapreduce.CryptoUtils;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.TaskAttemptID;
import org.apache.hadoop.mapreduce.task.reduce.MapHost;
import org.apache.hadoop.mapreduce.task.reduce.MapOutput;
import org.apache.hadoop.mapreduce.task.reduce.MergeManager;
import org.apache.hadoop.mapreduce.task.reduce.ShuffleClientMetrics;

/**
 * Takes map outputs from Hadoop's fetchers and merges them in the engine's order: equal keys by map
 * number, and then in the order that the map wrote them. Every map output goes to disk, since the
 * running reducer needs the heap.
 */
final class StableMergeManager<K, V> implements MergeManager<K, V> {
  private final Context<K, V> context;
  private final JobConf conf;
  private final Map<Integer, File> outputsByMap = new ConcurrentSkipListMap<>();
  private final Set<File> files = ConcurrentHashMap.newKeySet();
  private final AtomicLong filesMade = new AtomicLong();
  private StableMerge lastMerge;

  StableMergeManager(Context<K, V> context) {
    this.context = context;
    conf = context.getJobConf();
  }

  @Override
  public void waitForResource() {}

  @Override
  public MapOutput<K, V> reserve(TaskAttemptID map, long rawBytes, int fetcher) throws IOException {
    // Create the file now. Hadoop blames this worker for an error in reserve(), but blames the map
    // for one in shuffle().
    File file = newFile(rawBytes);
    OutputStream out = create(file);
    return new MapOutput<K, V>(map, rawBytes, true) {
      @Override
      public void shuffle(MapHost host, InputStream in, long storedBytes, long ignored,
          ShuffleClientMetrics metrics, Reporter reporter) throws IOException {
        Segments.copy(in, storedBytes, out, conf, reporter);
        out.close();
      }

      @Override
      public void commit() {
        outputsByMap.put(map.getTaskID().getId(), file);
      }

      @Override
      public void abort() {
        IOUtils.closeStream(out);
        delete(file);
      }

      @Override
      public String getDescription() {
        return "DISK";
      }
    };
  }

  /** Merges only adjacent files, which keeps equal keys in order through any number of passes. */
  @Override
  public RawKeyValueIterator close() throws IOException {
    int factor = Math.max(2, conf.getInt(MRJobConfig.IO_SORT_FACTOR, 10));
    List<File> runs = new ArrayList<>(outputsByMap.values());
    context.getMergedMapOutputsCounter().increment(runs.size());
    for (int at = 0; runs.size() > factor; at = at + 2 < runs.size() ? at + 1 : 0) {
      int count = Math.min(Math.min(factor, runs.size() - factor + 1), runs.size() - at);
      List<File> inputs = runs.subList(at, at + count);
      File merged = mergeToFile(inputs);
      inputs.clear();
      runs.add(at, merged);
    }
    lastMerge = open(runs);
    return lastMerge;
  }

  private File mergeToFile(List<File> inputs) throws IOException {
    File file = newFile(inputs.stream().mapToLong(File::length).sum());
    StableMerge records = open(inputs);
    try (FSDataOutputStream out = create(file)) {
      IFile.Writer<K, V> writer =
          new IFile.Writer<>(conf, out, null, null, context.getCodec(), null);
      while (records.next()) {
        writer.append(records.getKey(), records.getValue());
        context.getReporter().progress();
      }
      writer.close();
    } finally {
      records.close();
    }
    return file;
  }

  /** Creates a file, encrypted if the job encrypts its intermediate data. */
  private FSDataOutputStream create(File file) throws IOException {
    return CryptoUtils.wrapIfNecessary(conf,
        new FSDataOutputStream(new BufferedOutputStream(new FileOutputStream(file)), null));
  }

  /** Opens a merge and unlinks its files, so that their space is freed however the task ends. */
  private StableMerge open(List<File> inputs) throws IOException {
    StableMerge merge = new StableMerge(context, inputs);
    inputs.forEach(this::delete);
    return merge;
  }

  private File newFile(long bytes) throws IOException {
    String name = context.getReduceId() + "/resumed." + filesMade.getAndIncrement();
    File file = new File(
        context.getLocalDirAllocator().getLocalPathForWrite(name, bytes, conf).toUri().getPath());
    files.add(file);
    return file;
  }

  private void delete(File file) {
    files.remove(file);
    file.delete();
  }

  /** Closes the final merge, and deletes any remaining files. */
  void discard() {
    if (lastMerge != null) {
      lastMerge.close();
    }
    files.forEach(this::delete);
  }
}
