package ringmerge.hadoop;

import java.io.IOException;
import org.apache.hadoop.util.Progressable;

/** What the reducer had been given when the engine failed. */
interface Resumption {
  /** Reads past that in the stock shuffle's records, and fails if they cannot continue it. */
  void skipIn(StableMerge records, Progressable task) throws IOException;
}
