package ringmerge.hadoop;

import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.MapTask;
import org.apache.hadoop.mapred.ReduceTask;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.TaskType;

/** The names that differ between a map and a reduce. */
enum TaskKind {
  MAP(TaskType.MAP, MapTask.class, "ringmerge.map.memory", "stock collector"),
  REDUCE(TaskType.REDUCE, ReduceTask.class, "ringmerge.memory", "stock shuffle");

  final TaskType type;
  final Class<?> taskClass;
  /** The name of the setting for the engine's memory budget. */
  final String memory;
  /** The name of the Hadoop component that the plugin replaces, for messages. */
  final String stock;

  TaskKind(TaskType type, Class<?> taskClass, String memory, String stock) {
    this.type = type;
    this.taskClass = taskClass;
    this.memory = memory;
    this.stock = stock;
  }

  String containerMb() {
    return this == MAP ? MRJobConfig.MAP_MEMORY_MB : MRJobConfig.REDUCE_MEMORY_MB;
  }

  String containerCores() {
    return this == MAP ? MRJobConfig.MAP_CPU_VCORES : MRJobConfig.REDUCE_CPU_VCORES;
  }

  String containerResources() {
    return this == MAP
        ? MRJobConfig.MAP_RESOURCE_TYPE_PREFIX : MRJobConfig.REDUCE_RESOURCE_TYPE_PREFIX;
  }

  /** Whether the job's code is a process of its own, as under Streaming and Pipes. */
  boolean runsProcess(JobConf conf) {
    String streaming = this == MAP ? "stream.map.streamprocessor" : "stream.reduce.streamprocessor";
    return conf.get(streaming) != null || conf.get("mapreduce.pipes.executable") != null;
  }
}
