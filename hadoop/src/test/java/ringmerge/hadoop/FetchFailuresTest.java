package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.util.ArrayList;
import java.util.List;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapreduce.TaskType;
import org.junit.jupiter.api.Test;
import ringmerge.hadoop.FetchFailures.Outcome;
import ringmerge.hadoop.FetchFailures.Suspect;

/** The expected times follow from Hadoop's Fetcher and ShuffleSchedulerImpl. */
class FetchFailuresTest {
  private final JobConf conf = new JobConf();
  private FetchFailures failures;

  private static TaskAttemptID attempt(int map) {
    return new TaskAttemptID("1", 1, TaskType.MAP, map, 0);
  }

  /** Map n is on host n. The engine fails every 5 s. Gives the second of each report. */
  private List<Integer> reports(int seconds, int maps, Outcome outcome) throws DelegateException {
    failures = new FetchFailures(conf);
    List<Integer> reports = new ArrayList<>();
    for (int nowMs = 0; nowMs < 1000 * seconds; nowMs += 100) {
      for (int map = 0; map < maps && nowMs % 5000 == 0; map++) {
        failures.handleEngineFailure(attempt(map), "host" + map, "a problem", nowMs);
      }
      for (List<Suspect> suspects : failures.pollProbes(nowMs)) {
        failures.handleHostProbed(suspects.get(0).host);
        if (failures.handleOutcome(suspects.get(0), outcome, nowMs)) {
          reports.add(nowMs / 1000);
        }
      }
    }
    return reports;
  }

  @Test
  void shortOutageIsNeitherReportedNorCounted() throws DelegateException {
    assertEquals(List.of(), reports(45, 3, Outcome.REFUSED));
    assertEquals(0, failures.count());
  }

  @Test
  void refusedConnectionIsReportedAfterEachConnectTimeout() throws DelegateException {
    assertEquals(List.of(180, 373, 569), reports(600, 1, Outcome.REFUSED));
    assertEquals(3, failures.count());
  }

  @Test
  void errorStatusIsReportedFromItsSixthTime() throws DelegateException {
    assertEquals(List.of(118, 167, 227), reports(240, 1, Outcome.REJECTED));
    assertEquals(8, failures.count());
  }

  @Test
  void brokenBodyIsReportedAtOnce() throws DelegateException {
    assertEquals(List.of(1, 14, 30), reports(45, 1, Outcome.BROKEN));
    conf.setBoolean("mapreduce.reduce.shuffle.notify.readerror", false);
    assertEquals(List.of(), reports(45, 1, Outcome.BROKEN));
  }

  @Test
  void waitsForNodeManagerToRecover() throws DelegateException {
    conf.setBoolean("mapreduce.reduce.shuffle.fetch.retry.enabled", true);
    assertEquals(List.of(30, 73), reports(80, 1, Outcome.BROKEN));
  }

  @Test
  void busyHostIsNoFailure() throws DelegateException {
    assertEquals(List.of(), reports(600, 1, Outcome.BUSY));
    assertEquals(0, failures.count());
  }

  @Test
  void whatMayBeOurFaultOrHopelessGoesToTheStockShuffle() {
    assertThrows(DelegateException.class, () -> reports(10, 1, Outcome.SERVED));
    assertEquals(0, failures.count());
    assertThrows(DelegateException.class, () -> reports(200, 3, Outcome.REFUSED));
    assertEquals(1, failures.count());
    assertThrows(DelegateException.class, () -> reports(3600, 1, Outcome.BROKEN));
    assertEquals(30, failures.count());
  }

  @Test
  void mapThatIsNoLongerNeededIsNotBlamed() throws DelegateException {
    failures = new FetchFailures(conf);
    for (int map = 0; map < 3; map++) {
      failures.handleEngineFailure(attempt(map), "host", "a problem", 0);
    }
    List<Suspect> probed = failures.pollProbes(1000).iterator().next();
    failures.handleDone(0);
    failures.handleWithdrawn(attempt(1));
    for (int map = 0; map < 3; map++) {
      assertEquals(map == 2, failures.handleOutcome(probed.get(map), Outcome.BROKEN, 1000));
    }
  }
}
