import static java.nio.charset.StandardCharsets.US_ASCII;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** Parses the adapter's input as bytes. A run sends over a gigabyte, and strings would be slow. */
final class Requests {
  private static final int READ_BYTES = 1 << 16;

  private final InputStream input;
  private byte[] bytes = new byte[2 * READ_BYTES];
  private int filled;
  // This holds the offset of each word of the current line, and last the offset of the next line.
  private final List<Integer> starts = new ArrayList<>(List.of(0));

  Requests(InputStream input) {
    this.input = input;
  }

  /** Moves to the next line, and returns false at the end of the input. */
  boolean next() throws IOException {
    int used = starts.get(starts.size() - 1);
    filled -= used;
    System.arraycopy(bytes, used, bytes, 0, filled);
    starts.subList(1, starts.size()).clear();
    for (int i = 0; i < filled || readMore(); i++) {
      if (bytes[i] <= ' ') {
        starts.add(i + 1);
        if (bytes[i] == '\n') {
          return true;
        }
      }
    }
    return false;
  }

  String word(int index) {
    return new String(bytes, starts.get(index), length(index), US_ASCII);
  }

  long number(int index) {
    return Long.parseLong(word(index));
  }

  /** Decodes a word of hex digits. "-" is shorter than one element, and so gives an empty array. */
  float[] values(int index) {
    var values = new float[length(index) / (2 * Float.BYTES)];
    var bits = new byte[Float.BYTES * values.length];
    for (int i = 0, at = starts.get(index); i < bits.length; i++, at += 2) {
      bits[i] = (byte) (valueOf(bytes[at]) << 4 | valueOf(bytes[at + 1]));
    }
    // A bulk copy keeps every bit, so it does not alter a signalling NaN.
    ByteBuffer.wrap(bits).asFloatBuffer().get(values);
    return values;
  }

  private int length(int index) {
    return starts.get(index + 1) - starts.get(index) - 1;
  }

  private boolean readMore() throws IOException {
    if (filled + READ_BYTES > bytes.length) {
      bytes = Arrays.copyOf(bytes, 2 * filled + READ_BYTES);
    }
    int size = input.read(bytes, filled, READ_BYTES);
    filled += Math.max(size, 0);
    return size > 0;
  }

  /** Returns the value of a hex digit. Only the letters have bit 6 set. */
  private static int valueOf(byte digit) {
    return (digit & 0xf) + 9 * (digit >> 6);
  }
}
