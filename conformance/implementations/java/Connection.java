import java.io.EOFException;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;

/** A non-blocking socket. */
final class Connection {
  // I/O is done in chunks, because a channel copies the whole buffer even if little of it is sent.
  private static final int CHUNK_BYTES = 1 << 18;
  // A close discards at most this much unread input. That is more than a socket's buffer holds, and
  // the limit keeps a peer that never stops writing from blocking the close.
  private static final int MAX_DRAINED_BYTES = 1 << 26;

  private final SocketChannel channel;

  /** Takes ownership of the channel, and closes it if it cannot be configured. */
  Connection(SocketChannel channel) throws IOException {
    this.channel = channel;
    try {
      channel.configureBlocking(false);
      channel.setOption(StandardSocketOptions.TCP_NODELAY, true);
    } catch (IOException e) {
      channel.close();
      throw e;
    }
  }

  static Connection open(InetSocketAddress address, Deadline deadline) throws IOException {
    SocketChannel channel = SocketChannel.open();
    try {
      channel.socket().connect(address, deadline.millisecondsLeft());
    } catch (IOException e) {
      channel.close();
      throw e;
    }
    return new Connection(channel);
  }

  /** Returns a little-endian buffer, as the wire needs. Java's default is big-endian. */
  static ByteBuffer allocate(int bytes) {
    return ByteBuffer.allocate(bytes).order(ByteOrder.LITTLE_ENDIAN);
  }

  /** Reads what has arrived, and returns whether {@code bytes} is now full. */
  boolean fill(ByteBuffer bytes) throws IOException {
    while (bytes.hasRemaining()) {
      int size = channel.read(nextChunk(bytes));
      if (size < 0) {
        throw new EOFException("the stream ended");
      }
      if (size == 0) {
        return false;
      }
      bytes.position(bytes.position() + size);
    }
    return true;
  }

  /** Writes what the socket takes, and returns whether that was the rest of {@code bytes}. */
  boolean flush(ByteBuffer bytes) throws IOException {
    while (bytes.hasRemaining()) {
      int size = channel.write(nextChunk(bytes));
      if (size == 0) {
        return false;
      }
      bytes.position(bytes.position() + size);
    }
    return true;
  }

  SelectionKey watch(Selector selector, int operations, Object attachment) throws IOException {
    return channel.register(selector, operations, attachment);
  }

  /** Discards unread input first, or the close would reset the connection and lose sent frames. */
  void close() {
    ByteBuffer unread = allocate(1 << 14);
    try (channel) {
      int drained = 0;
      while (drained < MAX_DRAINED_BYTES && channel.read(unread.clear()) > 0) {
        drained += unread.position();
      }
    } catch (IOException e) {
      // The connection has gone already, and nothing more can be delivered.
    }
  }

  private static ByteBuffer nextChunk(ByteBuffer bytes) {
    return bytes.slice(bytes.position(), Math.min(bytes.remaining(), CHUNK_BYTES));
  }
}
