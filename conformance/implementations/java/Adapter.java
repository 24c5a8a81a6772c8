import java.io.BufferedOutputStream;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.time.Duration;
import java.util.Arrays;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;

/**
 * The adapter through which the tcpreduce conformance suite calls the transport. It reads one
 * request per line from standard input, and writes one reply per line to standard output.
 */
public final class Adapter {
  private final Requests request = new Requests(System.in);
  private Transport transport;
  private Duration timeout = Transport.NO_TIMEOUT;
  private float[] buffer = {};

  private Adapter() {}

  public static void main(String[] arguments) throws IOException, InterruptedException {
    var adapter = new Adapter();
    var output = new BufferedOutputStream(new FileOutputStream(FileDescriptor.out));
    while (adapter.request.next()) {
      adapter.reply().writeTo(output);
    }
  }

  private Reply reply() throws InterruptedException {
    try {
      return serve();
    } catch (IOException | IllegalArgumentException | ExecutionException e) {
      Throwable failure = e instanceof ExecutionException ? e.getCause() : e;
      if (failure instanceof IOException || failure instanceof IllegalArgumentException) {
        return new Reply("@error " + failure.getMessage());
      }
      // A bug must end the process. As an error reply, it would pass the cases that expect one.
      throw new IllegalStateException(failure);
    }
  }

  private Reply serve() throws IOException, ExecutionException, InterruptedException {
    Reply reply = Reply.ok();
    switch (request.word(0)) {
      case "hello" -> reply = new Reply("@ok 1 Java port");
      case "timeout" -> timeout = Duration.ofMillis(request.number(1));
      case "coordinator" ->
          transport = Transport.coordinator(request.word(1), request.number(2), timeout);
      case "worker" ->
          transport =
              Transport.worker(request.word(1), request.number(2), request.number(3), timeout);
      case "info" -> reply = new Reply("@ok " + transport.rank() + " " + transport.worldSize());
      case "send" -> {
        float[] values = request.values(2);
        transport.send(request.number(1), values);
        // Overwriting the array exposes a send that still uses it after returning.
        Arrays.fill(values, -1);
      }
      case "recv" -> reply = Reply.ok(transport.recv(request.number(1)));
      case "allreduce" -> {
        buffer = request.values(1);
        transport.allreduceSum(buffer);
        reply = Reply.ok(buffer);
      }
      case "aggregate" -> {
        buffer = request.values(1);
        new Aggregator(transport).aggregate(buffer);
        reply = Reply.ok(buffer);
      }
      case "buffer" -> reply = Reply.ok(buffer);
      case "close" -> {
        if (transport != null) {
          transport.close();
          transport = null;
        }
      }
      case "pair" -> reply = pair(request.values(1), request.values(2));
      case "bench" -> reply = bench(Math.toIntExact(request.number(1)), request.number(2));
      default -> reply = new Reply("@unsupported");
    }
    return reply;
  }

  private Reply pair(float[] first, float[] second)
      throws IOException, ExecutionException, InterruptedException {
    Transport.Pair pair = Transport.loopbackPair(timeout);
    try (Transport coordinator = pair.coordinator();
        Transport worker = pair.worker()) {
      // Each end waits for the other, so the worker runs in a thread.
      var working =
          new FutureTask<>(
              () -> {
                worker.allreduceSum(second);
                return second;
              });
      new Thread(working).start();
      try {
        coordinator.allreduceSum(first);
      } finally {
        // Wait for the worker's call before closing it. A failed coordinator ends that call too.
        working.get();
      }
      return Reply.ok(first, second);
    }
  }

  private Reply bench(int count, long rounds) throws IOException {
    var values = new float[count];
    transport.allreduceSum(values);
    long start = System.nanoTime();
    for (long round = 0; round < rounds; round++) {
      transport.allreduceSum(values);
    }
    long nanoseconds = System.nanoTime() - start;
    for (int i = 0; i < count; i++) {
      values[i] = i % 251 + transport.rank();
    }
    transport.allreduceSum(values);
    long sum = 0;
    for (float value : values) {
      sum += (long) value;
    }
    return new Reply("@ok " + nanoseconds + " " + sum);
  }
}
