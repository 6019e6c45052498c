package ringmerge.hadoop;

/** Says that a task must use Hadoop's stock code. The message is logged as the reason. */
final class DelegateException extends Exception {
  private static final long serialVersionUID = 1;

  DelegateException(String reason) {
    super(reason);
  }
}
