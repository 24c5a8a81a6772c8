import java.io.Closeable;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.time.Duration;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;

/**
 * One rank's connections to its peers. A transport serves one call at a time. Its timeout limits
 * the join and each later call.
 *
 * <p>A bad argument throws {@link IllegalArgumentException}. Any other failure closes the
 * transport. That tells the peers of the failure, and keeps stale frames out of later rounds.
 */
public final class Transport implements Closeable {
  public static final Duration NO_TIMEOUT = Duration.ofMillis(Long.MAX_VALUE);

  /** A coordinator and a worker that are connected to each other. */
  public record Pair(Transport coordinator, Transport worker) {}

  private final int rank;
  private final int worldSize;
  private final List<Connection> peers;
  private final Duration timeout;
  private final Selector selector;

  private Transport(int rank, int worldSize, List<Connection> peers, Duration timeout)
      throws IOException {
    this.rank = rank;
    this.worldSize = worldSize;
    this.peers = peers;
    this.timeout = timeout;
    try {
      selector = Selector.open();
    } catch (IOException e) {
      peers.forEach(Connection::close);
      throw e;
    }
  }

  /** Listens on {@code address}, and returns once every worker has announced itself. */
  public static Transport coordinator(String address, long worldSize, Duration timeout)
      throws IOException {
    int size = checkedWorldSize(worldSize);
    try (ServerSocketChannel listener = Join.listen(address)) {
      return new Transport(0, size, Join.admit(listener, size, new Deadline(timeout)), timeout);
    }
  }

  /** Connects to a coordinator that is already listening. */
  public static Transport worker(String address, long rank, long worldSize, Duration timeout)
      throws IOException {
    if (rank <= 0) {
      throw new IllegalArgumentException("worker rank must be > 0; use coordinator() for rank 0");
    }
    int size = checkedWorldSize(worldSize);
    if (rank >= size) {
      throw new IllegalArgumentException("invalid worker rank " + rank + " in a world of " + size);
    }
    Connection coordinator = Join.dial(address, (int) rank, new Deadline(timeout));
    return new Transport((int) rank, size, List.of(coordinator), timeout);
  }

  public static Pair loopbackPair(Duration timeout) throws IOException {
    try (ServerSocketChannel listener = Join.listen("127.0.0.1:0")) {
      // The system queues the connection, so the worker need not wait for an accept.
      Transport worker = worker("127.0.0.1:" + listener.socket().getLocalPort(), 1, 2, timeout);
      try {
        List<Connection> workers = Join.admit(listener, 2, new Deadline(timeout));
        return new Pair(new Transport(0, 2, workers, timeout), worker);
      } catch (IOException e) {
        worker.close();
        throw e;
      }
    }
  }

  public int rank() {
    return rank;
  }

  public int worldSize() {
    return worldSize;
  }

  /** Writes one frame to a peer. */
  public void send(long peer, float[] values) throws IOException {
    checkLength(values);
    var frame = new Transfer.Outgoing(checkedPeer(peer), Transfer.Outgoing.encode(values));
    complete(List.of(frame), new Deadline(timeout));
  }

  /** Reads one frame of any length from a peer. */
  public float[] recv(long peer) throws IOException {
    var frame = new Transfer.Incoming(checkedPeer(peer), Transfer.Incoming.ANY_LENGTH);
    complete(List.of(frame), new Deadline(timeout));
    return frame.values();
  }

  /** Replaces {@code buffer} with its sum over all ranks. A failure leaves it unchanged. */
  public void allreduceSum(float[] buffer) throws IOException {
    checkLength(buffer);
    var deadline = new Deadline(timeout);
    float[] sum;
    if (rank == 0) {
      sum = buffer.clone();
      for (Transfer.Incoming frame : readFromEach(buffer.length, deadline)) {
        float[] values = frame.values();
        for (int i = 0; i < sum.length; i++) {
          sum[i] += values[i];
        }
      }
      writeToEach(sum, deadline);
    } else {
      writeToEach(buffer, deadline);
      sum = readFromEach(buffer.length, deadline).get(0).values();
    }
    System.arraycopy(sum, 0, buffer, 0, buffer.length);
  }

  @Override
  public void close() throws IOException {
    try {
      // Close the selector first: a channel's socket stays open while it is registered with one.
      selector.close();
    } finally {
      for (Connection peer : peers) {
        peer.close();
      }
    }
  }

  private List<Transfer.Incoming> readFromEach(int length, Deadline deadline) throws IOException {
    var frames = new ArrayList<Transfer.Incoming>();
    for (int peer = 0; peer < peers.size(); peer++) {
      frames.add(new Transfer.Incoming(peer, length));
    }
    complete(frames, deadline);
    return frames;
  }

  private void writeToEach(float[] values, Deadline deadline) throws IOException {
    ByteBuffer bytes = Transfer.Outgoing.encode(values);
    var frames = new ArrayList<Transfer.Outgoing>();
    for (int peer = 0; peer < peers.size(); peer++) {
      frames.add(new Transfer.Outgoing(peer, bytes.duplicate()));
    }
    complete(frames, deadline);
  }

  /** Serves all the peers at once, so that a dead peer is noticed while another is silent. */
  private void complete(List<? extends Transfer> transfers, Deadline deadline) throws IOException {
    if (!selector.isOpen()) {
      throw new IOException("the transport is closed");
    }
    var waiting = new LinkedHashMap<SelectionKey, Transfer>();
    for (Transfer transfer : transfers) {
      if (!advance(transfer)) {
        waiting.put(
            peers.get(transfer.peer()).watch(selector, transfer.operation(), null), transfer);
      }
    }
    while (!waiting.isEmpty()) {
      try {
        selector.select(deadline.millisecondsLeft());
      } catch (IOException e) {
        throw closeAfter(waiting.values().iterator().next(), e);
      }
      for (SelectionKey key : selector.selectedKeys()) {
        if (advance(waiting.get(key))) {
          waiting.remove(key);
          key.interestOps(0);
        }
      }
      selector.selectedKeys().clear();
    }
  }

  private boolean advance(Transfer transfer) throws IOException {
    try {
      return transfer.advance(peers.get(transfer.peer()));
    } catch (IOException e) {
      throw closeAfter(transfer, e);
    }
  }

  private IOException closeAfter(Transfer failed, IOException cause) throws IOException {
    close();
    int peerRank = rank == 0 ? failed.peer() + 1 : 0;
    return new IOException("rank " + peerRank + ": " + cause.getMessage(), cause);
  }

  private int checkedPeer(long peer) {
    if (peer < 0 || peer >= peers.size()) {
      throw new IllegalArgumentException(
          "peer index " + peer + " out of range (have " + peers.size() + " peers)");
    }
    return (int) peer;
  }

  private static int checkedWorldSize(long worldSize) {
    if (worldSize <= 0) {
      throw new IllegalArgumentException("world_size must be > 0");
    }
    if (worldSize > Join.MAX_WORLD_SIZE) {
      throw new IllegalArgumentException(
          "world_size " + worldSize + " is over the limit of " + Join.MAX_WORLD_SIZE);
    }
    return (int) worldSize;
  }

  private static void checkLength(float[] values) {
    if (values.length > Transfer.MAX_ELEMENTS) {
      throw new IllegalArgumentException(Transfer.tooLong(values.length));
    }
  }
}
