package ringmerge.hadoop;

import java.util.Arrays;
import org.apache.hadoop.util.Progressable;

/**
 * A loser tree over the keys of one slab, which the engine passes in batches. The JNI library calls
 * it by name, to implement the trait Tournament in src/merge/foreign.rs.
 *
 * <pre>key = i32 length, i32 rank, bytes        (little-endian)</pre>
 */
final class Tournament {
  private static final int HEADER_BYTES = 2 * Integer.BYTES;
  private static final int ENDED = -1;
  private static final int SAMPLE_PERIOD = 16;

  /** The result of {@link #play}. */
  final int[] winners;

  private final JobComparator order;
  private final Progressable task;
  /** For each input: its batch of keys, the batch's end, and the current key's start and length. */
  private final byte[][] keys;
  private final int[] ends;
  private final int[] starts;
  private final int[] lengths;
  /** Node 1 is the root, and input i enters at node (inputs + i) / 2. */
  private final int[] losers;
  private int inputsUnseen;
  /**
   * The key array that the latest refill replaced. The next refill reuses it; until then it still
   * holds the previous winner's key, for the order check.
   */
  private byte[] spare = new byte[0];
  private int last = -1;
  private int lastStart;
  private int lastLength;
  private byte[] sampled;
  private int winnersSinceSample;

  Tournament(JobComparator order, int inputs, int keysMax, Progressable task) {
    this.order = order;
    this.task = task;
    winners = new int[keysMax];
    keys = new byte[inputs][];
    Arrays.fill(keys, spare);
    ends = new int[inputs];
    starts = new int[inputs];
    lengths = new int[inputs];
    losers = new int[inputs];
    inputsUnseen = inputs;
  }

  /**
   * Refills an input with the first {@code bytes} of the inbox, and merges until an input needs a
   * refill. Returns the number of entries written to {@link #winners}.
   */
  int play(int input, int bytes) {
    task.progress();
    byte[] lastKeys = keys[input];
    keys[input] = spare.length >= bytes ? spare : new byte[bytes + bytes / 8];
    spare = lastKeys;
    System.arraycopy(order.inbox, 0, keys[input], 0, bytes);
    ends[input] = bytes;
    moveTo(input, 0);
    if (inputsUnseen > 0 && --inputsUnseen > 0) {
      return 0;
    }

    int count = 0;
    int winner = last < 0 ? build(1) : replay(input);
    while (lengths[winner] != ENDED) {
      // An out-of-order key wins right after its predecessor, so check only when an input wins
      // twice in a row.
      if (winner == last && order.isAfter(
          lastKeys, lastStart, lastLength, keys[winner], starts[winner], lengths[winner])) {
        winners[count++] = ~winner;
        break;
      }
      last = winners[count++] = winner;
      lastKeys = keys[winner];
      lastStart = starts[winner];
      lastLength = lengths[winner];
      if (++winnersSinceSample == SAMPLE_PERIOD) {
        sample(lastKeys);
      }
      if (lastStart + lastLength == ends[winner]) {
        break;
      }
      moveTo(winner, lastStart + lastLength);
      winner = replay(winner);
    }
    return count;
  }

  /**
   * Checks the winner against the previous sample. Under a comparator that is not transitive,
   * adjacent keys can be in order while distant keys are not.
   */
  private void sample(byte[] lastKeys) {
    byte[] key = Arrays.copyOfRange(lastKeys, lastStart, lastStart + lastLength);
    if (sampled != null && order.isAfter(sampled, 0, sampled.length, key, 0, key.length)) {
      throw new IllegalStateException(order.contradiction());
    }
    sampled = key;
    winnersSinceSample = 0;
  }

  private void moveTo(int input, int offset) {
    starts[input] = offset + HEADER_BYTES;
    lengths[input] = offset == ends[input] ? ENDED : Records.intAt(keys[input], offset);
  }

  /** Plays the matches under a node, and returns their winner. */
  private int build(int node) {
    if (node >= losers.length) {
      return node - losers.length;
    }
    int left = build(2 * node);
    int right = build(2 * node + 1);
    int winner = beats(left, right) ? left : right;
    losers[node] = left + right - winner;
    return winner;
  }

  private int replay(int input) {
    int rising = input;
    for (int node = (losers.length + input) / 2; node > 0; node /= 2) {
      int waiting = losers[node];
      int winner = beats(waiting, rising) ? waiting : rising;
      losers[node] = waiting + rising - winner;
      rising = winner;
    }
    return rising;
  }

  private boolean beats(int a, int b) {
    if (lengths[a] == ENDED || lengths[b] == ENDED) {
      return lengths[b] == ENDED;
    }
    int byKey = order.compare(keys[a], starts[a], lengths[a], keys[b], starts[b], lengths[b]);
    return (byKey == 0 ? rank(a) - rank(b) : byKey) < 0;
  }

  private int rank(int input) {
    return Records.intAt(keys[input], starts[input] - Integer.BYTES);
  }
}
