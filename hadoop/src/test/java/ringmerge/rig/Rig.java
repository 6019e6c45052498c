package ringmerge.rig;

import java.io.IOException;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;

/**
 * Hadoop's side of scripts/compare. The first argument is a verb. The others are settings as
 * {@code name=value}: the rig's own, which start with {@code rig.}, or Hadoop's.
 */
public final class Rig {
  private Rig() {}

  /** Runs a verb and ends the process, whatever threads Hadoop has left behind. */
  public static void main(String[] args) {
    try {
      Configuration options = new Configuration(false);
      for (int i = 1; i < args.length; i++) {
        String[] setting = args[i].split("=", 2);
        options.set(setting[0], setting[1]);
      }
      switch (args[0]) {
        case "gen" -> Gen.run(options);
        case "serve" -> serve(options);
        case "reduce" -> TimedReduce.run(options);
        case "gen-job" -> TimedJob.generate(options);
        case "job" -> TimedJob.run(options);
        default -> throw new IllegalArgumentException("unknown verb " + args[0]);
      }
    } catch (Throwable e) {
      e.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }

  /** Prints the server's addresses, then serves until standard input ends. */
  private static void serve(Configuration options) throws IOException {
    JobDirectory job = JobDirectory.open(Path.of(options.get("rig.dir")));
    var server = new LoopbackShuffleHandler(job, options.getInt("rig.hosts", 1));
    System.out.println(String.join(",", server.hosts()));
    System.in.readAllBytes();
  }
}
