package ringmerge.hadoop;

/**
 * The format of the records that pass between Java and the engine.
 *
 * <pre>record = i32 key length, i32 value length, key, value        (little-endian)</pre>
 */
final class Records {
  static final int HEADER_BYTES = 2 * Integer.BYTES;

  private Records() {}

  static int keyBytes(byte[] bytes, int record) {
    return intAt(bytes, record);
  }

  static int valueBytes(byte[] bytes, int record) {
    return intAt(bytes, record + Integer.BYTES);
  }

  /** The record's total size, or HEADER_BYTES if its header is not complete before limit. */
  static long size(byte[] bytes, int record, int limit) {
    return limit - record < HEADER_BYTES
        ? HEADER_BYTES
        : (long) HEADER_BYTES + keyBytes(bytes, record) + valueBytes(bytes, record);
  }

  static void putInt(byte[] bytes, int at, int value) {
    bytes[at] = (byte) value;
    bytes[at + 1] = (byte) (value >> 8);
    bytes[at + 2] = (byte) (value >> 16);
    bytes[at + 3] = (byte) (value >> 24);
  }

  static int intAt(byte[] bytes, int at) {
    return bytes[at] & 0xff | (bytes[at + 1] & 0xff) << 8 | (bytes[at + 2] & 0xff) << 16
        | bytes[at + 3] << 24;
  }
}
