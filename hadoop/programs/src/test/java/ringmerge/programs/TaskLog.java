package ringmerge.programs;

import java.util.List;
import java.util.Set;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CopyOnWriteArraySet;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.log4j.AppenderSkeleton;
import org.apache.log4j.Logger;
import org.apache.log4j.spi.LoggingEvent;

/**
 * Collects what tasks log until it is closed. Hive and Pig start jobs of their own accord,
 * and the log is the one place that has the counters of them all.
 */
final class TaskLog extends AppenderSkeleton implements AutoCloseable {
  private static final Pattern REDUCE = Pattern.compile("Final Counters for attempt_\\w+_r_");
  private static final Pattern ORDER =
      Pattern.compile("ringmerge (runs|sorts) this .*?, order ([^, ]+)");

  /** The final counters of each reduce, as Hadoop prints them. */
  final List<String> counters = new CopyOnWriteArrayList<>();
  /** The order of each reduce that started natively. */
  final List<String> orders = new CopyOnWriteArrayList<>();
  final Set<String> mapOrders = new CopyOnWriteArraySet<>();
  /** The plugin's lines about tasks that it delegated. */
  final List<String> delegations = new CopyOnWriteArrayList<>();

  TaskLog() {
    Logger.getRootLogger().addAppender(this);
  }

  /** Sums a counter, given by its printed name, over all reduces. */
  long sum(String name) {
    Pattern line = Pattern.compile("\t" + name + " ?=(\\d+)");
    return counters.stream().map(line::matcher).filter(Matcher::find)
        .mapToLong(found -> Long.parseLong(found.group(1))).sum();
  }

  @Override
  protected void append(LoggingEvent event) {
    String message = String.valueOf(event.getMessage());
    Matcher order = ORDER.matcher(message);
    if (order.lookingAt()) {
      (order.group(1).equals("runs") ? orders : mapOrders).add(order.group(2));
    } else if (REDUCE.matcher(message).lookingAt()) {
      counters.add(message);
    } else if (message.startsWith("ringmerge delegates")) {
      delegations.add(message);
    }
  }

  @Override
  public boolean requiresLayout() {
    return false;
  }

  @Override
  public void close() {
    Logger.getRootLogger().removeAppender(this);
  }
}
