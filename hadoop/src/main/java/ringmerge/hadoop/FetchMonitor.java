package ringmerge.hadoop;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import org.apache.hadoop.mapred.ShuffleConsumerPlugin.Context;
import org.apache.hadoop.mapred.TaskAttemptID;
import org.apache.hadoop.mapreduce.MRJobConfig;
import org.apache.hadoop.util.Daemon;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import ringmerge.hadoop.FetchFailures.Outcome;
import ringmerge.hadoop.FetchFailures.Suspect;

/** Runs the probes that {@link FetchFailures} schedules, and reports the failures it selects. */
final class FetchMonitor implements AutoCloseable {
  private static final Logger LOG = LoggerFactory.getLogger(FetchMonitor.class);

  private final Context<?, ?> context;
  private final Engine engine;
  private final FetchFailures failures;
  private final FetchProbe probe;
  /** This pool starts no thread until a fetch has failed. */
  private final ExecutorService probers;
  private final List<CompletableFuture<Map<Suspect, Outcome>>> running = new ArrayList<>();

  FetchMonitor(Context<?, ?> context, Engine engine, FetchFailures failures, ShuffleTls tls) {
    this.context = context;
    this.engine = engine;
    this.failures = failures;
    probe = new FetchProbe(context, tls);
    probers = Executors.newFixedThreadPool(
        context.getJobConf().getInt(MRJobConfig.SHUFFLE_PARALLEL_COPIES, 5), Daemon::new);
  }

  /** Collects the engine's failures and finished probes, and starts due probes. Does not block. */
  void update(long nowMs) throws IOException, DelegateException {
    String[] failed = engine.takeFailures();
    for (int i = 0; i < failed.length; i += 3) {
      failures.handleEngineFailure(
          TaskAttemptID.forName(failed[i]), failed[i + 1], failed[i + 2], nowMs);
    }
    for (Iterator<CompletableFuture<Map<Suspect, Outcome>>> each = running.iterator();
        each.hasNext(); ) {
      Map<Suspect, Outcome> outcomes = each.next().getNow(null);
      if (outcomes != null) {
        each.remove();
        settle(outcomes, nowMs);
      }
    }
    for (List<Suspect> suspects : failures.pollProbes(nowMs)) {
      Suspect first = suspects.get(0);
      LOG.warn("Cannot fetch {} map outputs from {}: {}", suspects.size(), first.host,
          first.problem);
      running.add(CompletableFuture.supplyAsync(() -> probeHost(suspects), probers));
    }
  }

  private Map<Suspect, Outcome> probeHost(List<Suspect> suspects) {
    Map<Suspect, Outcome> outcomes = new LinkedHashMap<>();
    Outcome outcome = Outcome.SERVED;
    for (Suspect suspect : suspects) {
      if (!outcome.holdsForWholeHost() && !probers.isShutdown()) {
        outcome = probe.run(suspect.host, suspect.attempt, suspect.wasServed);
      }
      outcomes.put(suspect, outcome);
    }
    return outcomes;
  }

  private void settle(Map<Suspect, Outcome> outcomes, long nowMs) throws DelegateException {
    for (Map.Entry<Suspect, Outcome> probed : outcomes.entrySet()) {
      Suspect suspect = probed.getKey();
      failures.handleHostProbed(suspect.host);
      if (failures.handleOutcome(suspect, probed.getValue(), nowMs)) {
        LOG.warn("Reporting a fetch failure for {}: {}", suspect.attempt, suspect.problem);
        context.getStatus().addFetchFailedMap(suspect.attempt);
      }
    }
  }

  @Override
  public void close() {
    probers.shutdownNow();
  }
}
