import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;

/** One frame on its way to or from one peer. It moves in steps, so that peers can take turns. */
sealed interface Transfer {
  // Without a limit, four bytes from a peer could make this process allocate 16 GiB.
  int MAX_ELEMENTS = 1 << 24;

  /** The index of the peer. */
  int peer();

  /** Returns the {@link SelectionKey} operation to wait for before the next step. */
  int operation();

  /** Reads or writes what it can without blocking, and returns whether the frame is complete. */
  boolean advance(Connection connection) throws IOException;

  static String tooLong(long count) {
    return "a frame of " + count + " elements is over the limit of " + MAX_ELEMENTS;
  }

  record Outgoing(int peer, ByteBuffer frame) implements Transfer {
    static ByteBuffer encode(float[] values) {
      ByteBuffer frame = Connection.allocate(Integer.BYTES + Float.BYTES * values.length);
      frame.putInt(values.length).asFloatBuffer().put(values);
      return frame.rewind();
    }

    @Override
    public int operation() {
      return SelectionKey.OP_WRITE;
    }

    @Override
    public boolean advance(Connection connection) throws IOException {
      return connection.flush(frame);
    }
  }

  final class Incoming implements Transfer {
    static final int ANY_LENGTH = -1;

    private final int peer;
    private final int expected;
    private final ByteBuffer header = Connection.allocate(Integer.BYTES);
    private ByteBuffer body;

    Incoming(int peer, int expected) {
      this.peer = peer;
      this.expected = expected;
    }

    @Override
    public int peer() {
      return peer;
    }

    @Override
    public int operation() {
      return SelectionKey.OP_READ;
    }

    @Override
    public boolean advance(Connection connection) throws IOException {
      if (body == null) {
        if (!connection.fill(header)) {
          return false;
        }
        long count = Integer.toUnsignedLong(header.getInt(0));
        if (expected != ANY_LENGTH && count != expected) {
          throw new IOException(
              "allreduce length mismatch: expected " + expected + ", got " + count);
        }
        if (count > MAX_ELEMENTS) {
          throw new IOException(tooLong(count));
        }
        body = Connection.allocate(Float.BYTES * (int) count);
      }
      return connection.fill(body);
    }

    /** The values of the complete frame. */
    float[] values() {
      var values = new float[body.capacity() / Float.BYTES];
      body.rewind().asFloatBuffer().get(values);
      return values;
    }
  }
}
