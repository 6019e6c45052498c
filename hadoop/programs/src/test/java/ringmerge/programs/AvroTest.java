package ringmerge.programs;

import java.io.IOException;
import java.nio.file.Path;
import org.apache.avro.Schema;
import org.apache.avro.SchemaBuilder;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.mapred.AvroKey;
import org.apache.avro.mapreduce.AvroJob;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.mapreduce.Job;
import org.apache.hadoop.mapreduce.Mapper;
import org.apache.hadoop.mapreduce.Reducer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Avro records as keys. With an ignored field, keys whose bytes differ can be equal. */
class AvroTest {
  private static final Schema KEY = SchemaBuilder.record("Key").fields()
      .name("amount").orderIgnore().type().longType().noDefault()
      .name("hundreds").orderDescending().type().intType().noDefault()
      .requiredString("word")
      .endRecord();

  @Test
  void recordWithDescendingAndIgnoredFields(@TempDir Path dir) throws Exception {
    Programs programs = new Programs(dir, "0");
    programs.assertNative("java", (settings, output) -> {
      Job job = Job.getInstance(Programs.configuration(settings));
      job.setMapperClass(ToRecords.class);
      job.setReducerClass(Sum.class);
      AvroJob.setMapOutputKeySchema(job, KEY);
      job.setMapOutputValueClass(LongWritable.class);
      return programs.run(job, output);
    });
  }

  static final class ToRecords extends Mapper<Object, Text, AvroKey<GenericRecord>, LongWritable> {
    @Override
    protected void map(Object offset, Text line, Context context)
        throws IOException, InterruptedException {
      String[] fields = line.toString().split("\t");
      GenericRecord key = new GenericData.Record(KEY);
      key.put("word", fields[0]);
      key.put("hundreds", Integer.parseInt(fields[1]) / 100);
      key.put("amount", Long.parseLong(fields[2]));
      context.write(new AvroKey<>(key), new LongWritable(Long.parseLong(fields[2])));
    }
  }

  static final class Sum extends Reducer<AvroKey<GenericRecord>, LongWritable, String, Long> {
    @Override
    protected void reduce(AvroKey<GenericRecord> key, Iterable<LongWritable> values,
        Context context) throws IOException, InterruptedException {
      long sum = 0;
      for (LongWritable value : values) {
        // Hadoop reads each value's own key, so the ignored field shows if they were mixed up.
        sum += value.get() * (Long) key.datum().get("amount");
      }
      context.write(key.datum().get("hundreds") + " " + key.datum().get("word"), sum);
    }
  }
}
