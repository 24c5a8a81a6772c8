import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.OutputStream;
import java.nio.ByteBuffer;

/** One line of the adapter's output: some text, and then any arrays. */
record Reply(String text, float[]... arrays) {
  private static final byte[] DIGITS = "0123456789abcdef".getBytes(UTF_8);
  private static final int CHUNK_ELEMENTS = 1 << 13;

  static Reply ok(float[]... arrays) {
    return new Reply("@ok", arrays);
  }

  void writeTo(OutputStream output) throws IOException {
    output.write(text.getBytes(UTF_8));
    for (float[] values : arrays) {
      output.write((values.length == 0 ? " -" : " ").getBytes(UTF_8));
      for (int start = 0; start < values.length; start += CHUNK_ELEMENTS) {
        output.write(spell(values, start, Math.min(CHUNK_ELEMENTS, values.length - start)));
      }
    }
    output.write('\n');
    output.flush();
  }

  private static byte[] spell(float[] values, int start, int count) {
    var bits = new byte[Float.BYTES * count];
    // A bulk copy keeps every bit, so it does not alter a signalling NaN.
    ByteBuffer.wrap(bits).asFloatBuffer().put(values, start, count);
    var digits = new byte[2 * bits.length];
    for (int i = 0; i < bits.length; i++) {
      digits[2 * i] = DIGITS[bits[i] >> 4 & 0xf];
      digits[2 * i + 1] = DIGITS[bits[i] & 0xf];
    }
    return digits;
  }
}
