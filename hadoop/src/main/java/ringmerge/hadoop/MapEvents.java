package ringmerge.hadoop;

import java.io.IOException;
import java.net.URI;
import org.apache.hadoop.mapred.JobID;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapred.TaskCompletionEvent;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Passes the maps' completion events to the engine, at the pace of Hadoop's EventFetcher. */
final class MapEvents {
  private static final Logger LOG = LoggerFactory.getLogger(MapEvents.class);
  private static final long PERIOD_MS = 1000;
  private static final long RETRY_MS = 5000;
  private static final int ERRORS_MAX = 10;

  private final Context<?, ?> context;
  private final Engine engine;
  private final FetchFailures failures;
  private final Timeline timeline;
  private final int pageSize;
  private int received;
  private int errorsInRow;
  private long dueMs = Long.MIN_VALUE;

  MapEvents(Context<?, ?> context, Engine engine, FetchFailures failures, Timeline timeline) {
    this.context = context;
    this.engine = engine;
    this.failures = failures;
    this.timeline = timeline;
    // All reducers ask at once, and the application master holds every reply in its heap.
    int share = 3_000_000 / context.getJobConf().getNumReduceTasks();
    pageSize = Math.min(Math.max(share, 100), 10_000);
  }

  /** If a poll is due, fetches new events from the application master and applies them. */
  void forward(long nowMs) throws IOException {
    while (nowMs >= dueMs) {
      for (TaskCompletionEvent event : nextPage(nowMs)) {
        apply(event);
      }
    }
  }

  private TaskCompletionEvent[] nextPage(long nowMs) throws IOException {
    TaskAttemptID reduce = TaskAttemptID.downgrade(context.getReduceId());
    JobID job = reduce.getJobID();
    try {
      TaskCompletionEvent[] page = context.getUmbilical()
          .getMapCompletionEvents(job, received, pageSize, reduce).getMapTaskCompletionEvents();
      received += page.length;
      errorsInRow = 0;
      dueMs = page.length == pageSize ? nowMs : nowMs + PERIOD_MS;
      return page;
    } catch (IOException e) {
      if (++errorsInRow == ERRORS_MAX) {
        throw new IOException("cannot get map completion events from the application master", e);
      }
      LOG.warn("Cannot get map completion events; will try again", e);
      dueMs = nowMs + RETRY_MS;
      return new TaskCompletionEvent[0];
    }
  }

  private void apply(TaskCompletionEvent event) throws IOException {
    TaskAttemptID attempt = event.getTaskAttemptId();
    int map = attempt.getTaskID().getId();
    switch (event.getTaskStatus()) {
      case SUCCEEDED:
        String host = URI.create(event.getTaskTrackerHttp()).getAuthority();
        engine.fetchFrom(map, host, attempt.toString());
        if (!failures.isDone(map)) {
          timeline.handlePending(map, host);
        }
        break;
      case TIPFAILED:
        engine.skipMap(map);
        failures.handleDone(map);
        timeline.handleSettled(map);
        break;
      default:
        engine.withdrawAttempt(attempt.toString());
        failures.handleWithdrawn(attempt);
        timeline.handleSettled(map);
    }
  }
}
