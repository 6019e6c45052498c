package ringmerge.programs;

import java.io.DataInput;
import java.io.DataOutput;
import java.io.IOException;
import java.nio.file.Path;
import org.apache.hadoop.hbase.CellComparator;
import org.apache.hadoop.hbase.KeyValue;
import org.apache.hadoop.hbase.io.ImmutableBytesWritable;
import org.apache.hadoop.hbase.util.Bytes;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.io.WritableComparable;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.lib.reduce.LongSumReducer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The keys of HBase's bulk loads, without a server. */
class HbaseTest {
  @TempDir
  Path dir;

  @Test
  void rowKeys() throws Exception {
    assertNative("bytes", ToRows.class, ImmutableBytesWritable.class);
  }

  @Test
  void cellKeys() throws Exception {
    assertNative("java", ToCells.class, CellKey.class);
  }

  private void assertNative(String order, Class<? extends Mapper<?, ?, ?, ?>> mapper, Class<?> key)
      throws Exception {
    Programs programs = new Programs(dir, "0");
    programs.assertNative(order, (settings, output) -> {
      Job job = Job.getInstance(Programs.configuration(settings));
      job.setMapperClass(mapper);
      job.setReducerClass(LongSumReducer.class);
      job.setOutputKeyClass(key);
      job.setOutputValueClass(LongWritable.class);
      return programs.run(job, output);
    });
  }

  static final class ToRows extends Mapper<Object, Text, ImmutableBytesWritable, LongWritable> {
    @Override
    protected void map(Object offset, Text line, Context context)
        throws IOException, InterruptedException {
      String[] fields = line.toString().split("\t");
      LongWritable amount = new LongWritable(Long.parseLong(fields[2]));
      context.write(new ImmutableBytesWritable(Bytes.toBytes(fields[0])), amount);
      context.write(new ImmutableBytesWritable(Bytes.toBytes(Integer.parseInt(fields[1]))), amount);
    }
  }

  static final class ToCells extends Mapper<Object, Text, CellKey, LongWritable> {
    @Override
    protected void map(Object offset, Text line, Context context)
        throws IOException, InterruptedException {
      String[] fields = line.toString().split("\t");
      long amount = Long.parseLong(fields[2]);
      CellKey key = new CellKey();
      key.cell = new KeyValue(Bytes.toBytes(fields[0]), Bytes.toBytes("f"),
          Bytes.toBytes(Integer.parseInt(fields[1]) / 200), amount % 3,
          amount % 5 == 0 ? KeyValue.Type.Delete : KeyValue.Type.Put);
      context.write(key, new LongWritable(amount));
    }
  }

  /** Stands in for {@code Import.CellWritableComparable}: HBase's cell, in HBase's order. */
  static final class CellKey implements WritableComparable<CellKey> {
    private KeyValue cell;

    @Override
    public void write(DataOutput out) throws IOException {
      KeyValue.write(cell, out);
    }

    @Override
    public void readFields(DataInput in) throws IOException {
      cell = KeyValue.create(in);
    }

    @Override
    public int compareTo(CellKey other) {
      return CellComparator.getInstance().compare(cell, other.cell);
    }

    @Override
    public int hashCode() {
      return Bytes.hashCode(cell.getRowArray(), cell.getRowOffset(), cell.getRowLength());
    }

    @Override
    public String toString() {
      return cell.toString();
    }
  }
}
