package ringmerge.rig;

import java.io.IOException;
import java.lang.reflect.Proxy;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.stream.Stream;
import org.apache.commons.lang3.reflect.FieldUtils;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.LocalDirAllocator;
import org.apache.hadoop.mapred.AMFeedback;
import org.apache.hadoop.mapred.Counters;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.MROutputFiles;
import org.apache.hadoop.mapred.MapOutputFile;
import org.apache.hadoop.mapred.MapTaskCompletionEventsUpdate;
import org.apache.hadoop.mapred.ReduceTask;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin;
import org.apache.hadoop.mapred.Task.CombineOutputCollector;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapred.TaskCompletionEvent;
import org.apache.hadoop.mapred.TaskStatus;
import org.apache.hadoop.mapred.TaskUmbilicalProtocol;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.TaskCounter;
import org.apache.hadoop.mapreduce.security.token.JobTokenSecretManager;
import org.apache.hadoop.util.Progress;

/** Plays the reduce task and the application master around a shuffle plugin. */
public final class StandInTask {
  private final List<TaskCompletionEvent> events = new CopyOnWriteArrayList<>();
  private final List<Object> reportsSent = new CopyOnWriteArrayList<>();
  private final JobDirectory job;
  private final JobConf conf;
  private Map<TaskAttemptID, MapOutputFile> localMaps;
  private TaskStatus status;
  final CountingReporter reporter = new CountingReporter();
  TaskAttemptID id;

  /** The first attempt of the job's only reduce, with no map announced yet. */
  public StandInTask(JobDirectory job, JobConf conf, Path scratch) {
    this.job = job;
    this.conf = conf;
    conf.set(MRConfig.LOCAL_DIR, scratch.toAbsolutePath().toString());
    setAttempt(0);
  }

  public void setAttempt(int number) {
    id = TaskAttemptID.forName(job.attempt('r', 0, number));
  }

  /** Adds a completion event, at any time. */
  public void announce(String attempt, TaskCompletionEvent.Status status, String host) {
    TaskAttemptID map = TaskAttemptID.forName(attempt);
    events.add(new TaskCompletionEvent(
        events.size(), map, map.getTaskID().getId(), true, status, "http://" + host));
  }

  /** Announces every map, placing them on the hosts in turn. */
  public void announceAll(List<String> hosts) {
    for (int i = 0; i < job.maps().size(); i++) {
      announce(
          job.maps().get(i), TaskCompletionEvent.Status.SUCCEEDED, hosts.get(i % hosts.size()));
    }
  }

  /** Hands the plugin files instead of events, as LocalJobRunner does. */
  public void useLocalFiles() {
    localMaps = new HashMap<>();
    for (String map : job.maps()) {
      localMaps.put(TaskAttemptID.forName(map), new MROutputFiles() {
        @Override
        public org.apache.hadoop.fs.Path getOutputFile() {
          return JobDirectory.hadoopPath(job.mapOutput(map));
        }
      });
    }
  }

  public long counter(Enum<?> name) {
    return reporter.getCounter(name).getValue();
  }

  public long counter(String group, String name) {
    return reporter.getCounter(group, name).getValue();
  }

  /** The attempt in each report of a failed fetch, whether it has been sent or is about to be. */
  public List<String> reports() {
    return Stream.concat(reportsSent.stream(), Stream.of(status.getFetchFailedMaps().toArray()))
        .map(String::valueOf).toList();
  }

  /** The task's counters, all of them. */
  public Counters counters() {
    return reporter.counters;
  }

  /** What ReduceTask would pass to the plugin's init. */
  @SuppressWarnings("unchecked")
  public ShuffleConsumerPlugin.Context<Object, Object> context()
      throws IOException, IllegalAccessException {
    ReduceTask task = new ReduceTask("", id, 0, job.maps().size(), 1);
    task.setConf(conf);
    status = (TaskStatus) FieldUtils.readField(task, "taskStatus", true);
    if (localMaps == null) {
      task.setShuffleSecret(JobTokenSecretManager.createSecretKey(job.secret()));
    }
    Progress copy = task.getProgress().addPhase("copy");
    Progress sort = task.getProgress().addPhase("sort");
    task.getProgress().addPhase("reduce");
    return new ShuffleConsumerPlugin.Context<>(
        id, conf, FileSystem.getLocal(conf), umbilical(),
        new LocalDirAllocator(MRConfig.LOCAL_DIR), reporter, JobDirectory.codec(conf),
        conf.getCombinerClass(),
        new CombineOutputCollector<>(
            reporter.getCounter(TaskCounter.COMBINE_OUTPUT_RECORDS), reporter, conf),
        reporter.getCounter(TaskCounter.SPILLED_RECORDS),
        reporter.getCounter(TaskCounter.COMBINE_INPUT_RECORDS),
        reporter.getCounter(TaskCounter.SHUFFLED_MAPS),
        reporter.getCounter(TaskCounter.REDUCE_SHUFFLE_BYTES),
        reporter.getCounter(TaskCounter.FAILED_SHUFFLE),
        reporter.getCounter(TaskCounter.MERGED_MAP_OUTPUTS),
        status, copy, sort, task, task.getMapOutputFile(), localMaps);
  }

  private TaskUmbilicalProtocol umbilical() {
    AMFeedback carryOn = new AMFeedback();
    carryOn.setTaskFound(true);
    return (TaskUmbilicalProtocol) Proxy.newProxyInstance(
        getClass().getClassLoader(), new Class<?>[] {TaskUmbilicalProtocol.class},
        (proxy, method, args) -> {
          if (!method.getName().equals("statusUpdate")) {
            return page((int) args[1], (int) args[2]);
          }
          reportsSent.addAll(status.getFetchFailedMaps());
          return carryOn;
        });
  }

  private MapTaskCompletionEventsUpdate page(int from, int max) {
    return new MapTaskCompletionEventsUpdate(
        events.stream().skip(from).limit(max).toArray(TaskCompletionEvent[]::new), false);
  }
}
