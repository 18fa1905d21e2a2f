package neap;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.StandardOpenOption;

/** Tells Neap what only the driver knows: in a file beside it, or from another machine through stderr. */
final class Facts {
  private Facts() {}

  static synchronized void tell(String name, String value) {
    String file = System.getProperty("spark.neap.facts");
    if (file == null) {
      System.err.println("neap-fact: " + name + " " + value);
      return;
    }
    try {
      Files.write(new File(file).toPath(), (name + " " + value + "\n").getBytes("UTF-8"), StandardOpenOption.CREATE, StandardOpenOption.APPEND);
    } catch (IOException error) {
      System.err.println("[neap: cannot note the application's " + name + ": " + error + "]");
    }
  }
}
