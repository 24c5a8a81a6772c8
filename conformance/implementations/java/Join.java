import java.io.Closeable;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.SocketTimeoutException;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.SortedMap;
import java.util.TreeMap;

/** Makes a rank's connections, as the coordinator or as a worker. */
final class Join {
  static final int MAX_WORLD_SIZE = 1 << 16;
  // The coordinator drops a connection that announces this rank or higher. The first four bytes of
  // HTTP, of TLS and of a big-endian rank all decode to such a number.
  private static final int FIRST_STRAY_RANK = 1 << 16;

  private Join() {}

  static ServerSocketChannel listen(String address) throws IOException {
    ServerSocketChannel listener = ServerSocketChannel.open();
    try {
      // The operating system caps this backlog at its own limit.
      return listener.bind(resolve(address).get(0), MAX_WORLD_SIZE);
    } catch (IOException e) {
      listener.close();
      throw new IOException("coordinator failed to bind " + address + ": " + e.getMessage(), e);
    }
  }

  /** Returns the workers' connections in rank order, once all have announced themselves. */
  static List<Connection> admit(ServerSocketChannel listener, int worldSize, Deadline deadline)
      throws IOException {
    try (var acceptor = new Acceptor(listener, worldSize)) {
      return acceptor.awaitWorkers(deadline);
    }
  }

  /** Connects to a coordinator that is already listening, and announces the rank. */
  static Connection dial(String address, int rank, Deadline deadline) throws IOException {
    Connection connection = null;
    try {
      connection = connectToAny(resolve(address), deadline);
      // A new socket always has room for four bytes.
      connection.flush(Connection.allocate(Integer.BYTES).putInt(0, rank));
      return connection;
    } catch (IOException e) {
      if (connection != null) {
        connection.close();
      }
      throw new IOException(
          "worker rank " + rank + " failed to connect to " + address + ": " + e.getMessage(), e);
    }
  }

  private static Connection connectToAny(List<InetSocketAddress> addresses, Deadline deadline)
      throws IOException {
    IOException failure = null;
    for (InetSocketAddress address : addresses) {
      try {
        return Connection.open(address, deadline);
      } catch (IOException e) {
        failure = e;
      }
    }
    throw failure;
  }

  /** Resolves HOST:PORT to one or more socket addresses. */
  private static List<InetSocketAddress> resolve(String address) throws IOException {
    int colon = address.lastIndexOf(':');
    var found = new ArrayList<InetSocketAddress>();
    try {
      int port = Integer.parseInt(address.substring(colon + 1));
      for (InetAddress host : InetAddress.getAllByName(address.substring(0, colon))) {
        found.add(new InetSocketAddress(host, port));
      }
    } catch (IllegalArgumentException | IndexOutOfBoundsException e) {
      throw new IOException("the address is not HOST:PORT", e);
    }
    return found;
  }

  private record Newcomer(Connection connection, ByteBuffer announcement) {}

  /** Reads all new connections at once, so that a silent client cannot block the join. */
  private static final class Acceptor implements Closeable {
    private final ServerSocketChannel listener;
    private final int worldSize;
    private final Selector selector = Selector.open();
    private final SortedMap<Integer, Connection> workers = new TreeMap<>();
    // These connections have not been handed to the caller, so close() closes them.
    private final Set<Connection> owned = new HashSet<>();

    Acceptor(ServerSocketChannel listener, int worldSize) throws IOException {
      this.listener = listener;
      this.worldSize = worldSize;
    }

    List<Connection> awaitWorkers(Deadline deadline) throws IOException {
      listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
      while (workers.size() + 1 < worldSize) {
        try {
          selector.select(deadline.millisecondsLeft());
        } catch (SocketTimeoutException e) {
          throw new IOException("timed out waiting for ranks " + missingRanks() + " to join", e);
        }
        for (SelectionKey key : selector.selectedKeys()) {
          if (key.attachment() instanceof Newcomer newcomer) {
            readRank(key, newcomer);
          } else {
            accept();
          }
        }
        selector.selectedKeys().clear();
      }
      for (Connection worker : workers.values()) {
        owned.remove(worker);
      }
      return List.copyOf(workers.values());
    }

    @Override
    public void close() throws IOException {
      for (Connection connection : owned) {
        connection.close();
      }
      selector.close();
    }

    private void accept() throws IOException {
      SocketChannel channel = listener.accept();
      if (channel != null) {
        var connection = new Connection(channel);
        owned.add(connection);
        var newcomer = new Newcomer(connection, Connection.allocate(Integer.BYTES));
        connection.watch(selector, SelectionKey.OP_READ, newcomer);
      }
    }

    private void readRank(SelectionKey key, Newcomer newcomer) throws IOException {
      Connection connection = newcomer.connection();
      try {
        if (!connection.fill(newcomer.announcement())) {
          return;
        }
      } catch (IOException e) {
        drop(connection);
        return;
      }
      key.cancel();
      long rank = Integer.toUnsignedLong(newcomer.announcement().getInt(0));
      if (rank >= FIRST_STRAY_RANK) {
        drop(connection);
      } else if (rank == 0 || rank >= worldSize) {
        throw new IOException("invalid worker rank " + rank);
      } else if (workers.putIfAbsent((int) rank, connection) != null) {
        throw new IOException("two workers announced rank " + rank);
      }
    }

    private void drop(Connection stray) {
      owned.remove(stray);
      stray.close();
    }

    private List<Integer> missingRanks() {
      var missing = new ArrayList<Integer>();
      for (int rank = 1; rank < worldSize; rank++) {
        if (!workers.containsKey(rank)) {
          missing.add(rank);
        }
      }
      return missing;
    }
  }
}
