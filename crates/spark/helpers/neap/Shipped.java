package neap;

import java.io.File;
import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.file.Files;
import org.apache.hadoop.fs.FileUtil;
import org.apache.hadoop.util.ShutdownHookManager;
import org.apache.spark.SparkUserAppException;
import org.apache.spark.deploy.SparkSubmit;

/** On a Standalone worker, unpacks an application and runs it as a client of the same cluster: BUNDLE ITS_URL. */
public final class Shipped implements Runnable {
  /** Below that of Spark's own hooks, which close the event log. */
  private static final int LAST = 1;

  private final File events = new File("events");
  private final String url;

  private Shipped(String url) {
    this.url = url;
  }

  public static void main(String[] arguments) throws Exception {
    FileUtil.unZip(new File(arguments[0]), new File(".").getCanonicalFile());
    Shipped shipped = new Shipped(arguments[1]);
    shipped.events.mkdir();
    ShutdownHookManager.get().addShutdownHook(shipped, LAST);
    int code = 1;
    try {
      new SparkSubmit().doSubmit(new String(Files.readAllBytes(new File("neap/order").toPath()), "UTF-8").split("\0", -1));
      code = 0;
    } catch (Exception error) {
      if (!(error instanceof SparkUserAppException)) {
        throw error;
      }
      Facts.tell("exit", String.valueOf(((SparkUserAppException) error).exitCode()));
      System.exit(1);
    } finally {
      Lingering.endWith(code);
    }
  }

  /** Sends the event log to where the bundle came from. */
  @Override
  public void run() {
    for (File log : events.listFiles()) {
      try {
        HttpURLConnection request = (HttpURLConnection) URI.create(url + "/" + log.getName()).toURL().openConnection();
        request.setRequestMethod("PUT");
        request.setDoOutput(true);
        request.setFixedLengthStreamingMode(log.length());
        Files.copy(log.toPath(), request.getOutputStream());
        request.getResponseCode();
      } catch (IOException error) {
        System.err.println("[neap: cannot hand in the event log: " + error + "]");
      }
    }
  }
}
