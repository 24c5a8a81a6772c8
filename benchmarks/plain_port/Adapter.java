import java.io.BufferedReader;
import java.io.DataInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;

/**
 * A typical first attempt at a port: it blocks on its workers in turn, and has a timeout for each
 * read. It meets every `must` rule, and hangs in the cases of several `should` rules.
 */
public final class Adapter {
  private static final int MOST_ELEMENTS = 1 << 26;

  private Socket[] peers = new Socket[0];
  private int rank;
  private int worldSize;
  private int timeout;
  private float[] buffer = new float[0];

  public static void main(String[] arguments) throws IOException {
    var adapter = new Adapter();
    var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.US_ASCII));
    for (String line; (line = requests.readLine()) != null; ) {
      String reply;
      try {
        reply = adapter.answer(line.split(" "));
      } catch (IOException error) {
        reply = "@error " + error.getMessage();
      } catch (NumberFormatException error) {
        reply = "@unsupported";
      }
      System.out.write((reply + "\n").getBytes(StandardCharsets.UTF_8));
      System.out.flush();
    }
  }

  private String answer(String[] words) throws IOException {
    switch (words[0]) {
      case "hello":
        return "@ok 1 plain";
      case "timeout":
        timeout = Integer.parseInt(words[1]);
        return "@ok";
      case "coordinator":
        coordinate(address(words[1]), Integer.parseInt(words[2]));
        return "@ok";
      case "worker":
        work(address(words[1]), Integer.parseInt(words[2]), Integer.parseInt(words[3]));
        return "@ok";
      case "info":
        return "@ok " + rank + " " + worldSize;
      case "send":
        send(peer(words[1]), parse(words[2]));
        return "@ok";
      case "recv":
        return "@ok " + spell(receive(peer(words[1])));
      case "allreduce":
        buffer = parse(words[1]);
        buffer = allreduce(buffer);
        return "@ok " + spell(buffer);
      case "buffer":
        return "@ok " + spell(buffer);
      case "close":
        close();
        return "@ok";
      default:
        return "@unsupported";
    }
  }

  private void coordinate(InetSocketAddress address, int size) throws IOException {
    if (size < 1 || size > 65536) {
      throw new IOException("world_size must be > 0");
    }
    rank = 0;
    worldSize = size;
    peers = new Socket[size - 1];
    try (var listener = new ServerSocket()) {
      listener.setReuseAddress(true);
      listener.setSoTimeout(timeout);
      listener.bind(address, 512);
      for (int joined = 1; joined < size; joined++) {
        Socket worker = configured(listener.accept());
        try {
          int its = read(worker, 4).getInt();
          if (its < 1 || its >= size || peers[its - 1] != null) {
            throw new IOException("invalid worker rank " + its);
          }
          peers[its - 1] = worker;
        } catch (IOException error) {
          worker.close();
          throw error;
        }
      }
    } catch (IOException error) {
      close();
      throw error;
    }
  }

  private void work(InetSocketAddress address, int number, int size) throws IOException {
    if (number < 1) {
      throw new IOException("worker rank must be > 0");
    }
    Socket coordinator = configured(new Socket(address.getAddress(), address.getPort()));
    coordinator.getOutputStream().write(littleEndian(new byte[4]).putInt(number).array());
    rank = number;
    worldSize = size;
    peers = new Socket[] {coordinator};
  }

  private float[] allreduce(float[] own) throws IOException {
    if (rank > 0) {
      send(peers[0], own);
      return receive(peers[0], own.length);
    }
    float[] sum = own.clone();
    for (Socket worker : peers) {
      float[] values = receive(worker, own.length);
      for (int index = 0; index < sum.length; index++) {
        sum[index] += values[index];
      }
    }
    for (Socket worker : peers) {
      send(worker, sum);
    }
    return sum;
  }

  private void close() throws IOException {
    for (Socket peer : peers) {
      if (peer != null) {
        peer.close();
      }
    }
    peers = new Socket[0];
  }

  private Socket peer(String word) throws IOException {
    long index = Long.parseLong(word);
    if (index >= peers.length) {
      throw new IOException("peer index " + index + " out of range");
    }
    return peers[(int) index];
  }

  private Socket configured(Socket socket) throws IOException {
    socket.setTcpNoDelay(true);
    socket.setSoTimeout(timeout);
    return socket;
  }

  private static void send(Socket peer, float[] values) throws IOException {
    ByteBuffer frame = littleEndian(new byte[4 + 4 * values.length]).putInt(values.length);
    frame.asFloatBuffer().put(values);
    peer.getOutputStream().write(frame.array());
  }

  private static float[] receive(Socket peer, int length) throws IOException {
    float[] values = receive(peer);
    if (values.length != length) {
      throw new IOException("length mismatch: expected " + length + ", got " + values.length);
    }
    return values;
  }

  private static float[] receive(Socket peer) throws IOException {
    int count = read(peer, 4).getInt();
    if (count < 0 || count > MOST_ELEMENTS) {
      throw new IOException("a frame of " + Integer.toUnsignedString(count) + " is too long");
    }
    float[] values = new float[count];
    read(peer, 4 * count).asFloatBuffer().get(values);
    return values;
  }

  private static ByteBuffer read(Socket peer, int size) throws IOException {
    byte[] bytes = new byte[size];
    new DataInputStream(peer.getInputStream()).readFully(bytes);
    return littleEndian(bytes);
  }

  private static ByteBuffer littleEndian(byte[] bytes) {
    return ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
  }

  private static InetSocketAddress address(String text) {
    int colon = text.lastIndexOf(':');
    int port = Integer.parseInt(text.substring(colon + 1));
    return new InetSocketAddress(text.substring(0, colon), port);
  }

  private static float[] parse(String word) {
    byte[] bytes = word.equals("-") ? new byte[0] : HexFormat.of().parseHex(word);
    float[] values = new float[bytes.length / 4];
    ByteBuffer.wrap(bytes).asFloatBuffer().get(values);
    return values;
  }

  private static String spell(float[] values) {
    ByteBuffer bytes = ByteBuffer.allocate(4 * values.length);
    bytes.asFloatBuffer().put(values);
    return values.length == 0 ? "-" : HexFormat.of().formatHex(bytes.array());
  }
}
