import java.net.SocketTimeoutException;
import java.time.Duration;

/** The time that one whole call may take. A timeout for each read would restart with every byte. */
final class Deadline {
  private final long start = System.nanoTime();
  private final Duration timeout;

  Deadline(Duration timeout) {
    this.timeout = timeout;
  }

  /** Returns at least 1, because a selector or a socket takes 0 to mean no timeout. */
  int millisecondsLeft() throws SocketTimeoutException {
    Duration left = timeout.minusNanos(System.nanoTime() - start);
    if (left.isNegative()) {
      throw new SocketTimeoutException("timed out");
    }
    return (int) Math.min(left.toMillis(), Integer.MAX_VALUE - 1) + 1;
  }
}
