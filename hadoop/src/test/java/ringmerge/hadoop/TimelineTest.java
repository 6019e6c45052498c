package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static ringmerge.hadoop.Timeline.WAIT_PERIOD_MS;

import org.junit.jupiter.api.Test;

class TimelineTest {
  private final Timeline timeline = new Timeline(10, 0);
  private final Engine.Tally tally = new Engine.Tally();

  @Test
  void slowShuffleSaysOncePerPeriodWhatItWaitsFor() {
    tally.mapsDone = 4;
    for (int map = 0; map < 4; map++) {
      timeline.handlePending(map, map < 2 ? "a:1" : "b:1");
    }
    timeline.handleSettled(0);
    assertNull(timeline.pollWait(tally, WAIT_PERIOD_MS - 1));
    assertEquals("after 30.0 s, it waits for 3 of 10 maps to finish;"
        + " and 3 map outputs, from b:1 (2), a:1 (1)", timeline.pollWait(tally, WAIT_PERIOD_MS));
    assertNull(timeline.pollWait(tally, WAIT_PERIOD_MS + 1));
  }

  @Test
  void summaryDividesTheTime() {
    tally.mapsDone = 10;
    tally.storedBytes = 3 << 19;
    tally.slowestHost = "b:1";
    timeline.handleAllFetched(2000);
    timeline.handleFirstRecords(2500);
    assertEquals("fetched 10 of 10 maps, 1.5 MiB, in 2.0 s; merged for 0.5 s before the first"
        + " record and 6.5 s beside the reducer; spilled 0 bytes; passes before the final merge:"
        + " 0 within memory, 0 from memory to disk, 0 from disk to disk; peak memory 0 bytes;"
        + " slowest host b:1",
        timeline.summary(tally, 9000));
  }
}
