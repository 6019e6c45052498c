package ringmerge.hadoop;

import java.io.IOException;

/**
 * A map's two sorts, numbered as slots. A slot's sort starts with its first batch, takes no more
 * once it is being read, and is empty again after its end.
 */
interface Sorts {
  void add(int slot, Batch batch) throws IOException;

  /**
   * Gives whole IFile records of one partition. Returns the partition in the high half and their
   * length in the low one, 0 if none came within a moment, or -1 at the sort's end.
   */
  long read(int slot, byte[] into) throws IOException;
}
