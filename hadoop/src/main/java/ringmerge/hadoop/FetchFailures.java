package ringmerge.hadoop;

import java.util.ArrayList;
import java.util.BitSet;
import java.util.Collection;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/**
 * Decides which failed fetches to report to the application master. Does no I/O, and takes the time
 * as an argument.
 *
 * <p>Invariant: a map is reported only after a failed probe, which is a fetch by Java's own HTTP
 * client. The engine's failures only trigger probes. Probes are paced, counted and reported like
 * the fetches of Hadoop's Fetcher and ShuffleSchedulerImpl, because the master adds up the reports
 * of all reducers and reruns a map after three.
 */
final class FetchFailures {
  /** Hadoop's timeout for one connection attempt, which is also its interval between attempts. */
  static final int CONNECT_TRY_MS = 60_000;

  /** The engine retries within milliseconds, so most failures need no probe. */
  private static final long FIRST_PROBE_AFTER_MS = 1000;
  private static final long NEVER = Long.MAX_VALUE;

  /** How a probe ended. */
  enum Outcome {
    SERVED,
    /** Status 429. */
    BUSY,
    /** The connection was refused. */
    REFUSED,
    /** The host name does not resolve, there is no route, or connecting timed out. */
    UNREACHABLE,
    /** The host accepted the connection, but did not reply in time. */
    SILENT,
    /** The reply's headers are missing, have an error status, or lack a valid signature. */
    REJECTED,
    /** The reply's body is short or damaged. */
    BROKEN;

    boolean holdsForWholeHost() {
      return this != SERVED && this != REJECTED && this != BROKEN;
    }
  }

  /** A map attempt that the engine has failed to fetch, and still needs. */
  static final class Suspect {
    final TaskAttemptID attempt;
    final String host;
    /** The engine's latest error message for this attempt. */
    String problem;
    /** Whether a probe has read the map output's header. Later probes read the whole output. */
    boolean wasServed;
    private boolean isFailing;
    private int failures;
    /** When Hadoop would have begun the fetch that is now under way. */
    private long sinceMs;
    private long dueMs = NEVER;

    private Suspect(TaskAttemptID attempt, String host) {
      this.attempt = attempt;
      this.host = host;
    }
  }

  private final Map<TaskAttemptID, Suspect> suspects = new LinkedHashMap<>();
  private final Set<TaskAttemptID> withdrawn = new HashSet<>();
  private final BitSet doneMaps = new BitSet();
  private final Set<String> hostsBeingProbed = new HashSet<>();
  private final long connectMs;
  private final long bodyRetryMs;
  private final long pauseMaxMs;
  private final boolean reportsEveryBrokenBody;
  private final int reportEvery;
  private final int unreportedMax;
  private final int failuresMax;
  private long count;

  FetchFailures(JobConf conf) {
    connectMs = conf.getInt(MRJobConfig.SHUFFLE_CONNECT_TIMEOUT, 180_000);
    // With fetch retry enabled, a NodeManager may restart without its maps being rerun.
    bodyRetryMs = conf.getBoolean(MRJobConfig.SHUFFLE_FETCH_RETRY_ENABLED,
        conf.getBoolean(YarnConfiguration.NM_RECOVERY_ENABLED, false))
        ? conf.getInt(MRJobConfig.SHUFFLE_FETCH_RETRY_TIMEOUT_MS, 180_000)
        : 0;
    pauseMaxMs = conf.getLong(MRJobConfig.MAX_SHUFFLE_FETCH_RETRY_DELAY, 60_000);
    reportsEveryBrokenBody = conf.getBoolean(MRJobConfig.SHUFFLE_NOTIFY_READERROR, true);
    reportEvery = conf.getInt(MRJobConfig.SHUFFLE_FETCH_FAILURES, 10);
    unreportedMax = conf.getInt(MRJobConfig.MAX_SHUFFLE_FETCH_HOST_FAILURES, 5);
    failuresMax = Math.max(30, conf.getNumMapTasks() / 10);
  }

  /** The failures that Hadoop would have counted. */
  long count() {
    return count;
  }

  boolean isDone(int map) {
    return doneMaps.get(map);
  }

  void handleDone(int map) {
    doneMaps.set(map);
  }

  void handleWithdrawn(TaskAttemptID attempt) {
    withdrawn.add(attempt);
  }

  void handleEngineFailure(TaskAttemptID attempt, String host, String problem, long nowMs) {
    Suspect suspect = suspects.computeIfAbsent(attempt, id -> new Suspect(id, host));
    suspect.problem = problem;
    if (suspect.dueMs == NEVER) {
      suspect.sinceMs = nowMs;
      suspect.dueMs = nowMs + FIRST_PROBE_AFTER_MS;
    }
  }

  /**
   * The suspects that are due for a probe, grouped by host. A host is not returned again until
   * {@link #handleHostProbed} is called for it.
   */
  Collection<List<Suspect>> pollProbes(long nowMs) {
    suspects.values().removeIf(suspect -> !isWanted(suspect));
    Map<String, List<Suspect>> due = new HashMap<>();
    for (Suspect suspect : suspects.values()) {
      if (suspect.dueMs <= nowMs && !hostsBeingProbed.contains(suspect.host)) {
        due.computeIfAbsent(suspect.host, host -> new ArrayList<>()).add(suspect);
      }
    }
    hostsBeingProbed.addAll(due.keySet());
    return due.values();
  }

  void handleHostProbed(String host) {
    hostsBeingProbed.remove(host);
  }

  /** Returns whether to report the attempt to the master. */
  boolean handleOutcome(Suspect suspect, Outcome outcome, long nowMs) throws DelegateException {
    if (!isWanted(suspect)) {
      return false;
    }
    if (outcome == Outcome.BUSY) {
      suspect.sinceMs = suspect.dueMs = nowMs + FIRST_PROBE_AFTER_MS;
      return false;
    }
    suspect.isFailing = outcome != Outcome.SERVED;
    if (outcome == Outcome.SERVED) {
      if (suspect.wasServed) {
        throw giveUp(suspect, "Java's HTTP client can fetch it");
      }
      suspect.wasServed = true;
      suspect.dueMs = NEVER;
      return false;
    }
    long countsAtMs = suspect.sinceMs + patienceMs(outcome);
    suspect.dueMs = Math.min(countsAtMs, nowMs + CONNECT_TRY_MS);
    return nowMs >= countsAtMs && countFailure(suspect, outcome, nowMs);
  }

  /** How long Hadoop keeps trying before it counts such a failure. */
  private long patienceMs(Outcome outcome) {
    if (outcome == Outcome.REFUSED || outcome == Outcome.UNREACHABLE) {
      return connectMs;
    }
    return outcome == Outcome.BROKEN ? bodyRetryMs : 0;
  }

  private boolean countFailure(Suspect suspect, Outcome outcome, long nowMs)
      throws DelegateException {
    count++;
    int failures = ++suspect.failures;
    // Hadoop may fail the reducer in these two cases, so delegate and let the stock shuffle decide.
    if (failures >= failuresMax) {
      throw giveUp(suspect, "it has failed " + failures + " times");
    }
    if (count >= doneMaps.cardinality() && suspects.values().stream()
        .anyMatch(other -> other.isFailing && !other.host.equals(suspect.host))) {
      throw giveUp(suspect, "other hosts fail too, so this node may be at fault");
    }
    long pauseMs = Math.min((long) (10_000 * Math.pow(1.3, failures)), pauseMaxMs);
    suspect.sinceMs = suspect.dueMs = nowMs + pauseMs;
    return outcome == Outcome.REFUSED || outcome == Outcome.BROKEN && reportsEveryBrokenBody
        || failures % reportEvery == 0 || failures > unreportedMax;
  }

  private boolean isWanted(Suspect suspect) {
    return !doneMaps.get(suspect.attempt.getTaskID().getId())
        && !withdrawn.contains(suspect.attempt);
  }

  private static DelegateException giveUp(Suspect suspect, String why) {
    return new DelegateException("the engine cannot fetch " + suspect.attempt + " from "
        + suspect.host + " (" + suspect.problem + "), and " + why);
  }
}
