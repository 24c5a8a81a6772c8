import java.io.IOException;

/** Gives training code the all-reduce alone. */
public record Aggregator(Transport transport) {
  /** Replaces {@code gradients} with the sum of every rank's. */
  public void aggregate(float[] gradients) throws IOException {
    transport.allreduceSum(gradients);
  }
}
