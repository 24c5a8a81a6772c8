import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;

/** A tcpreduce adapter: one request a line on standard input, one reply a line on its output. */
public final class Adapter {
  private Transport transport;
  private Duration timeout = Transport.NO_TIMEOUT;
  private float[] buffer = {};

  private Adapter() {}

  public static void main(String[] arguments) throws IOException, InterruptedException {
    var adapter = new Adapter();
    var requests = new BufferedReader(new InputStreamReader(System.in, US_ASCII));
    for (String line = requests.readLine(); line != null; line = requests.readLine()) {
      System.out.println(adapter.reply(line.split(" ")));
      System.out.flush();
    }
  }

  private String reply(String[] words) throws InterruptedException {
    try {
      String results = serve(words);
      return results.isEmpty() ? "@ok" : "@ok " + results;
    } catch (UnsupportedOperationException e) {
      return "@unsupported";
    } catch (IOException | IllegalArgumentException | ExecutionException e) {
      return "@error " + e.getMessage();
    }
  }

  private String serve(String[] words)
      throws IOException, ExecutionException, InterruptedException {
    String results = "";
    switch (words[0]) {
      case "hello" -> results = "1 Java port";
      case "timeout" -> timeout = Duration.ofMillis(Long.parseLong(words[1]));
      case "coordinator" ->
          transport = Transport.coordinator(words[1], Long.parseLong(words[2]), timeout);
      case "worker" ->
          transport =
              Transport.worker(
                  words[1], Long.parseLong(words[2]), Long.parseLong(words[3]), timeout);
      case "info" -> results = transport.rank() + " " + transport.worldSize();
      case "send" -> {
        float[] values = parse(words[2]);
        transport.send(Long.parseLong(words[1]), values);
        Arrays.fill(values, -1);
      }
      case "recv" -> results = spell(transport.recv(Long.parseLong(words[1])));
      case "allreduce" -> {
        buffer = parse(words[1]);
        transport.allreduceSum(buffer);
        results = spell(buffer);
      }
      case "aggregate" -> {
        buffer = parse(words[1]);
        new Aggregator(transport).aggregate(buffer);
        results = spell(buffer);
      }
      case "buffer" -> results = spell(buffer);
      case "close" -> {
        if (transport != null) {
          transport.close();
          transport = null;
        }
      }
      case "pair" -> results = pair(parse(words[1]), parse(words[2]));
      case "bench" -> results = bench(Integer.parseInt(words[1]), Long.parseLong(words[2]));
      default -> throw new UnsupportedOperationException(words[0]);
    }
    return results;
  }

  private String pair(float[] first, float[] second)
      throws IOException, ExecutionException, InterruptedException {
    Transport.Pair pair = Transport.loopbackPair(timeout);
    try (Transport coordinator = pair.coordinator();
        Transport worker = pair.worker()) {
      // Each end waits for the other, so one needs a thread.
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
        // The worker must not be closed under its call. That ends even if the coordinator's fails.
        working.get();
      }
      return spell(first) + " " + spell(second);
    }
  }

  private String bench(int count, long rounds) throws IOException {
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
    return nanoseconds + " " + sum;
  }

  // Bulk copies move the bits as they are, which keeps a signalling NaN.
  private static float[] parse(String word) {
    byte[] bits = HexFormat.of().parseHex(word.equals("-") ? "" : word);
    var values = new float[bits.length / Float.BYTES];
    ByteBuffer.wrap(bits).asFloatBuffer().get(values);
    return values;
  }

  private static String spell(float[] values) {
    var bits = ByteBuffer.allocate(Float.BYTES * values.length);
    bits.asFloatBuffer().put(values);
    return values.length == 0 ? "-" : HexFormat.of().formatHex(bits.array());
  }
}
