package ringmerge.hadoop;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.Collectors;

/**
 * Builds a shuffle's log messages: what it is waiting for, and its summary. Takes the time as an
 * argument.
 */
final class Timeline {
  static final long WAIT_PERIOD_MS = 30_000;

  private static final int HOSTS_SHOWN = 3;
  private static final long NOT_YET = Long.MIN_VALUE;

  private final int maps;
  private final long startMs;
  /** The host of each map that has finished and has not been fetched. */
  private final Map<Integer, String> pending = new HashMap<>();
  private long fetchedMs = NOT_YET;
  private long mergedMs = NOT_YET;
  private long toldMs;

  Timeline(int maps, long nowMs) {
    this.maps = maps;
    startMs = toldMs = nowMs;
  }

  void handlePending(int map, String host) {
    pending.put(map, host);
  }

  void handleSettled(int map) {
    pending.remove(map);
  }

  void handleAllFetched(long nowMs) {
    fetchedMs = nowMs;
  }

  void handleFirstRecords(long nowMs) {
    mergedMs = nowMs;
  }

  /** Describes what the shuffle is waiting for, once every WAIT_PERIOD_MS; otherwise null. */
  String pollWait(Engine.Tally tally, long nowMs) {
    if (nowMs - toldMs < WAIT_PERIOD_MS) {
      return null;
    }
    toldMs = nowMs;
    List<String> waits = new ArrayList<>();
    if (fetchedMs != NOT_YET) {
      waits.add("its merges (" + merges(tally) + ")");
    } else {
      long unfinished = maps - tally.mapsDone - pending.size();
      if (unfinished > 0) {
        waits.add(unfinished + " of " + maps + " maps to finish");
      }
      if (!pending.isEmpty()) {
        waits.add(pending.size() + " map outputs, from " + busiestHosts());
      }
    }
    if (tally.pendingIo > 0) {
      waits.add(tally.pendingIo + " reads and writes of scratch");
    }
    return "after " + seconds(nowMs - startMs) + ", it waits for "
        + (waits.isEmpty() ? "its local files" : String.join("; and ", waits));
  }

  private String busiestHosts() {
    Map<String, Long> counts = pending.values().stream()
        .collect(Collectors.groupingBy(host -> host, TreeMap::new, Collectors.counting()));
    return counts.entrySet().stream()
        .sorted(Map.Entry.<String, Long>comparingByValue().reversed()).limit(HOSTS_SHOWN)
        .map(host -> host.getKey() + " (" + host.getValue() + ")")
        .collect(Collectors.joining(", ", "", counts.size() > HOSTS_SHOWN ? " and others" : ""));
  }

  /** The summary of an engine that stopped at {@code endMs}. */
  String summary(Engine.Tally tally, long endMs) {
    long fetched = fetchedMs == NOT_YET ? endMs : fetchedMs;
    long merged = mergedMs == NOT_YET ? endMs : mergedMs;
    return "fetched " + tally.mapsDone + " of " + maps + " maps, " + size(tally.storedBytes)
        + ", in " + seconds(fetched - startMs)
        + "; merged for " + seconds(merged - fetched) + " before the first record and "
        + seconds(endMs - merged) + " beside the reducer"
        + "; spilled " + size(tally.scratchBytesWritten) + "; " + merges(tally)
        + "; peak memory " + size(tally.peakMemoryBytes)
        + (tally.slowestHost.isEmpty() ? "" : "; slowest host " + tally.slowestHost)
        + (tally.fallbacks.isEmpty() ? "" : "; " + tally.fallbacks);
  }

  private static String merges(Engine.Tally tally) {
    return "passes before the final merge: " + tally.mergesInMemory + " within memory, "
        + tally.mergesToDisk + " from memory to disk, " + tally.mergesOnDisk + " from disk to disk";
  }

  private static String seconds(long ms) {
    return String.format(Locale.ROOT, "%.1f s", ms / 1000.0);
  }

  static String size(long bytes) {
    return bytes < MemoryBudget.MIB ? bytes + " bytes"
        : String.format(Locale.ROOT, "%.1f MiB", bytes / (double) MemoryBudget.MIB);
  }
}
