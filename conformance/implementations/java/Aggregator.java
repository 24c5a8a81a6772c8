import java.io.IOException;

/** Wraps a transport for training code, which needs only the all-reduce. */
public record Aggregator(Transport transport) {
  /** Replaces {@code gradients} with their sum over all ranks. */
  public void aggregate(float[] gradients) throws IOException {
    transport.allreduceSum(gradients);
  }
}
