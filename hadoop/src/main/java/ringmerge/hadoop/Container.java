package ringmerge.hadoop;

import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.yarn.api.records.ResourceInformation;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.util.UnitsConversionUtil;
import org.apache.hadoop.yarn.util.resource.ResourceUtils;

/** The size of a task's YARN container, inferred from settings since YARN does not report it. */
final class Container {
  private static final String MINIMUM_MB = YarnConfiguration.RM_SCHEDULER_MINIMUM_ALLOCATION_MB;

  private Container() {}

  /** Whether the task runs inside the application master. */
  static boolean isUber(JobConf conf) {
    return conf.getBoolean("mapreduce.task.uberized", false);
  }

  /**
   * The task's memory request, raised to the scheduler's minimum. A scheduler may round it up
   * further, but each does so differently, so that extra memory is not counted.
   *
   * @param node this worker's settings, which may differ from the job's
   */
  static long memoryMb(JobConf conf, TaskKind kind, Configuration node) {
    int usual = YarnConfiguration.DEFAULT_RM_SCHEDULER_MINIMUM_ALLOCATION_MB;
    long requested = requestedMb(conf, kind);
    int minimum = conf.getInt(MINIMUM_MB, usual);
    // Parsing the worker's settings is slow and happens on first use, so read them only if needed.
    return requested >= minimum
        ? requested : Math.max(requested, Math.min(minimum, node.getInt(MINIMUM_MB, usual)));
  }

  static long cores(JobConf conf, TaskKind kind) {
    ResourceInformation cores = request(conf, kind, "vcores");
    return cores != null ? cores.getValue() : conf.getInt(kind.containerCores(), 1);
  }

  private static long requestedMb(JobConf conf, TaskKind kind) {
    ResourceInformation memory = request(conf, kind, "memory|memory-mb");
    if (memory != null) {
      String unit = memory.getUnits().isEmpty() ? "Mi" : memory.getUnits();
      return UnitsConversionUtil.convert(unit, "Mi", memory.getValue());
    }
    if (isUber(conf)) {
      return conf.getInt(MRJobConfig.MR_AM_VMEM_MB, MRJobConfig.DEFAULT_MR_AM_VMEM_MB);
    }
    // Only Hadoop 3 leaves the size unset and derives it from -Xmx, and only it has this method.
    int size = conf.getInt(kind.containerMb(), -1);
    return size > 0 ? size : conf.getMemoryRequired(kind.type);
  }

  /**
   * Reads a resource request such as mapreduce.reduce.resource.memory-mb, which overrides
   * mapreduce.reduce.memory.mb. Returns null if it is not set.
   */
  private static ResourceInformation request(JobConf conf, TaskKind kind, String namePattern) {
    String prefix = isUber(conf) ? MRJobConfig.MR_AM_RESOURCE_PREFIX : kind.containerResources();
    return ResourceUtils.getRequestedResourcesFromConfig(conf, prefix).stream()
        .filter(resource -> resource.getName().matches(namePattern)).findFirst().orElse(null);
  }
}
