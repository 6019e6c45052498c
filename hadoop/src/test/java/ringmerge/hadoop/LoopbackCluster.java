package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.io.IOException;
import java.net.InetAddress;
import java.net.NetworkInterface;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileUtil;
import org.apache.hadoop.mapreduce.MRConfig;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.mapreduce.v2.MiniMRYarnCluster;
import org.apache.hadoop.util.GenericOptionsParser;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.nodemanager.containermanager.monitor.ContainersMonitor;

/**
 * A MiniMRYarnCluster that enforces its containers' memory and knows nothing of the plugin. {@link
 * ReleaseTest} uses this, so it keeps to Java 8.
 */
public final class LoopbackCluster implements AutoCloseable {
  /** Where the NodeManagers keep their files and the containers' logs. */
  static final Path DIR = Paths.get("target/cluster").toAbsolutePath();

  /** The settings that, beside the jar, give the other pairings of our halves with Hadoop's. */
  static final String COLLECTOR =
      MRJobConfig.MAP_OUTPUT_COLLECTOR_CLASS_ATTR + "=ringmerge.hadoop.RingmergeCollector";
  static final String STOCK_SHUFFLE =
      MRConfig.SHUFFLE_CONSUMER_PLUGIN + "=org.apache.hadoop.mapreduce.task.reduce.Shuffle";

  private static final Path JAR = Paths.get("target/ringmerge-hadoop.jar").toAbsolutePath();
  /**
   * By default a JVM reserves 1 GiB for classes, which puts any task past YARN's default limit on
   * virtual memory. The other flags make short JVMs cheaper.
   */
  private static final String SITE_JVM_FLAGS = "-XX:CompressedClassSpaceSize=64m"
      + " -XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
      + (System.getProperty("java.version").startsWith("1.")
          ? "" : " --add-opens=java.base/java.lang=ALL-UNNAMED");

  private final MiniMRYarnCluster cluster;

  LoopbackCluster() throws IOException {
    this(new Configuration(false));
  }

  /** With more of the site's settings. */
  public LoopbackCluster(Configuration more) throws IOException {
    // The ShuffleHandler and the application master listen on every address that there is.
    assertTrue(Collections.list(NetworkInterface.getNetworkInterfaces()).stream()
        .flatMap(each -> Collections.list(each.getInetAddresses()).stream())
        .allMatch(InetAddress::isLoopbackAddress), "run this through scripts/private-network");
    FileUtil.fullyDelete(DIR.toFile());
    // Containers inherit the class path. They are to find the plugin in its shipped jar alone.
    String classes = JAR.resolveSibling("classes").toString();
    System.setProperty("java.class.path",
        Stream.of(System.getProperty("java.class.path").split(File.pathSeparator))
            .filter(entry -> !entry.equals(classes))
            .collect(Collectors.joining(File.pathSeparator)));
    System.setProperty("test.build.data", DIR.toString());

    cluster = new MiniMRYarnCluster("yarn", 2);
    Configuration site = site();
    more.forEach(setting -> site.set(setting.getKey(), setting.getValue()));
    cluster.init(site);
    cluster.start();
    ContainersMonitor monitor =
        cluster.getNodeManager(0).getNMContext().getContainerManager().getContainersMonitor();
    assertTrue(monitor.isPmemCheckEnabled() && monitor.isVmemCheckEnabled());
  }

  private static Configuration site() {
    Configuration conf = new YarnConfiguration();
    conf.set("hadoop.tmp.dir", DIR.resolve("tmp").toString());
    conf.setBoolean(MRConfig.MAPREDUCE_MINICLUSTER_CONTROL_RESOURCE_MONITORING, true);
    conf.setBoolean(YarnConfiguration.YARN_MINICLUSTER_CONTROL_RESOURCE_MONITORING, true);
    // Left on, the monitor kills nothing: it relies on cgroups, which this cluster does not have.
    conf.setBoolean("yarn.nodemanager.resource.memory.enforced", false);
    conf.setInt(YarnConfiguration.NM_CONTAINER_MON_INTERVAL_MS, 500);
    conf.setFloat(YarnConfiguration.NM_MAX_PER_DISK_UTILIZATION_PERCENTAGE, 100);
    conf.set(MRJobConfig.MR_AM_ADMIN_COMMAND_OPTS, SITE_JVM_FLAGS);
    conf.set(MRJobConfig.MAPRED_MAP_ADMIN_JAVA_OPTS, SITE_JVM_FLAGS);
    conf.set(MRJobConfig.MAPRED_REDUCE_ADMIN_JAVA_OPTS, SITE_JVM_FLAGS);
    // The wildcard misses a jar that is on the cluster's own file system, here the local one.
    conf.setBoolean("mapreduce.client.libjars.wildcard", false);
    // TeraSort opens a file of its container through the local file system, whose cached instance
    // is here also the default one and has the job's working directory.
    conf.setBoolean("fs.file.impl.disable.cache", true);
    // Less waiting between the steps of a job.
    conf.setInt(YarnConfiguration.RM_NM_HEARTBEAT_INTERVAL_MS, 100);
    conf.setInt(MRJobConfig.MR_AM_TO_RM_HEARTBEAT_INTERVAL_MS, 100);
    conf.setInt(MRJobConfig.TASK_PROGRESS_REPORT_INTERVAL, 500);
    conf.setInt("mapreduce.client.completion.pollinterval", 200);
    // A second attempt would hide a first one that failed or was killed for its memory.
    // Most of these jobs have so little output that their maps would not start the engine.
    conf.setInt("ringmerge.map.small", 0);
    conf.setInt(MRJobConfig.MAP_MAX_ATTEMPTS, 1);
    conf.setInt(MRJobConfig.REDUCE_MAX_ATTEMPTS, 1);
    conf.setBoolean(MRJobConfig.MAP_SPECULATIVE, false);
    conf.setBoolean(MRJobConfig.REDUCE_SPECULATIVE, false);
    return conf;
  }

  /** A job's settings, with more of them as name=value. */
  Configuration stock(String... settings) throws IOException {
    return parse(new ArrayList<>(), settings);
  }

  /** The same after an operator has added the jar and the setting. */
  public Configuration plugin(String... settings) throws IOException {
    String plugin = MRConfig.SHUFFLE_CONSUMER_PLUGIN + "=ringmerge.hadoop.RingmergeShuffle";
    return parse(
        new ArrayList<>(Arrays.asList("-libjars", JAR.toString(), "-D", plugin)), settings);
  }

  private Configuration parse(List<String> args, String... settings) throws IOException {
    for (String setting : settings) {
      args.addAll(Arrays.asList("-D", setting));
    }
    Configuration conf = new Configuration(cluster.getConfig());
    return new GenericOptionsParser(conf, args.toArray(new String[0])).getConfiguration();
  }

  /** The lines of every task's log so far that have this text. */
  static List<String> logLines(String text) throws IOException {
    List<String> lines = new ArrayList<>();
    addLogLines(DIR.toFile(), text, lines);
    return lines;
  }

  /** Unlike Files.walk, this passes over what a NodeManager deletes meanwhile. */
  private static void addLogLines(File dir, String text, List<String> lines) throws IOException {
    File[] files = dir.getName().equals("usercache") ? null : dir.listFiles();
    for (File file : files == null ? new File[0] : files) {
      if (file.getName().startsWith("syslog")) {
        Files.readAllLines(file.toPath(), StandardCharsets.ISO_8859_1).stream()
            .filter(line -> line.contains(text)).forEach(lines::add);
      }
      addLogLines(file, text, lines);
    }
  }

  @Override
  public void close() {
    cluster.stop();
  }
}
