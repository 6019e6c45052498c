package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.util.Progressable;

/** The position that the reducer had reached when the engine failed. */
interface Resumption {
  /**
   * Skips the stock shuffle's records up to this position. Throws if they do not match what the
   * reducer has received.
   */
  void skipIn(StableMerge records, Progressable task) throws IOException;
}
