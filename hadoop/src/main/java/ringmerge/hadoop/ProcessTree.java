package ringmerge.hadoop;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.util.Collections;
import java.util.HashSet;
import java.util.Set;

/**
 * The memory of this process and its descendants, which is what a NodeManager limits. Hadoop's
 * class for this reads every process of the machine, which is too slow to do often.
 */
final class ProcessTree {
  private static final String SELF = "self";

  long residentBytes;
  long virtualBytes;
  private Set<String> found = Collections.emptySet();
  private Set<String> counted = Collections.singleton(SELF);

  /** Sums the memory of this process and its known descendants, reading one file for each. */
  ProcessTree measure() {
    residentBytes = 0;
    virtualBytes = 0;
    for (String process : counted) {
      for (String line : read(new File("/proc/" + process, "status")).split("\n")) {
        residentBytes += bytes(line, "VmRSS:");
        virtualBytes += bytes(line, "VmSize:");
      }
    }
    return this;
  }

  /**
   * Updates the set of descendants. A process is counted only once two calls in a row have found
   * it, because a forked child shows its parent's size until it calls exec.
   */
  void findDescendants() {
    counted = new HashSet<>(found);
    found = new HashSet<>();
    addChildren(SELF);
    counted.retainAll(found);
    counted.add(SELF);
  }

  private void addChildren(String process) {
    File[] threads = new File("/proc/" + process, "task").listFiles();
    for (File thread : threads == null ? new File[0] : threads) {
      for (String child : read(new File(thread, "children")).split(" ")) {
        if (!child.isEmpty() && found.add(child)) {
          addChildren(child);
        }
      }
    }
  }

  private static long bytes(String line, String field) {
    return line.startsWith(field) ? 1024 * Long.parseLong(line.replaceAll("\\D", "")) : 0;
  }

  /** Returns an empty string if the file's process or thread has ended. */
  private static String read(File file) {
    try {
      return new String(Files.readAllBytes(file.toPath()), ISO_8859_1);
    } catch (IOException ended) {
      return "";
    }
  }
}
