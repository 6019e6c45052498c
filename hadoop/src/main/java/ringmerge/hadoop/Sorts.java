package ringmerge.hadoop;

import java.io.IOException;

/**
 * A map's two sorts, in slots 0 and 1. A sort starts with its first batch, and accepts no more
 * batches once reading has begun. After it has been read to its end, its slot is empty again.
 */
interface Sorts {
  void add(int slot, Batch batch) throws IOException;

  /**
   * Reads whole IFile records of one partition. Returns the partition in the high 32 bits and the
   * byte count in the low 32; 0 if nothing is ready after a short wait; or -1 at the sort's end.
   */
  long read(int slot, byte[] into) throws IOException;
}
