package neap;

import java.io.File;
import java.io.RandomAccessFile;
import java.lang.reflect.Field;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/**
 * Sets the variables that are not known until a standby is claimed, such as the run's id.
 *
 * <p>Java cannot add to the environment that native code and child processes get. So a standby is started with
 * placeholders, and they are written over where they lie, as programs do to change their title.
 */
final class LateVariables {
  private static final String PLACEHOLDER = "NEAP_LATE_";
  /** The field of /proc/self/stat that says where the environment begins, counted from after the name. */
  private static final int ENVIRONMENT_START = 47;

  private final RandomAccessFile memory;
  private final List<Long> addresses = new ArrayList<Long>();
  private final Map<String, String> javas;

  @SuppressWarnings("unchecked")
  LateVariables() throws Exception {
    memory = new RandomAccessFile("/proc/self/mem", "rw");
    Field field = System.getenv().getClass().getDeclaredField("m");
    field.setAccessible(true);
    javas = (Map<String, String>) field.get(System.getenv());
    String stat = read("stat");
    long address = Long.parseLong(stat.substring(stat.lastIndexOf(')') + 2).split(" ")[ENVIRONMENT_START]);
    for (String entry : read("environ").split("\0")) {
      if (entry.startsWith(PLACEHOLDER)) {
        addresses.add(Long.valueOf(address));
        javas.remove(entry.substring(0, entry.indexOf('=')));
      }
      address += entry.length() + 1;
    }
    // Better to fail now, if the system does not allow it.
    set(new String[] {"NEAP_INDEX=0"});
  }

  private static String read(String name) throws Exception {
    return new String(Files.readAllBytes(new File("/proc/self", name).toPath()), "ISO-8859-1");
  }

  /** Each as NAME=VALUE. Placeholders that are left over repeat the last. */
  void set(String[] entries) throws Exception {
    for (int at = 0; at < addresses.size(); at++) {
      String entry = entries[Math.min(at, entries.length - 1)];
      memory.seek(((Long) addresses.get(at)).longValue());
      memory.write((entry + "\0").getBytes("UTF-8"));
      javas.put(entry.substring(0, entry.indexOf('=')), entry.substring(entry.indexOf('=') + 1));
    }
  }
}
