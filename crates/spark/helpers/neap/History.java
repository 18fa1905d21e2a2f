package neap;

import java.io.File;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.FileUtil;
import org.apache.hadoop.fs.Path;
import org.apache.spark.SparkConf;
import org.apache.spark.deploy.SparkHadoopUtil;
import org.apache.spark.deploy.history.FsHistoryProvider;
import org.apache.spark.deploy.history.HistoryServer;
import org.apache.spark.deploy.history.HistoryServer$;

/** A History Server of one application, until nobody looks: APPLICATION EVENT_DIRECTORY IDLE_SECONDS. */
public final class History {
  private History() {}

  public static void main(String[] arguments) throws Exception {
    String application = arguments[0];
    File events = new File("events").getCanonicalFile();
    SparkConf conf = new SparkConf().set("spark.history.fs.logDirectory", events.toURI().toString());
    if (events.mkdir()) {
      // Others' logs may be in that directory too, and the viewer has a right to only this one.
      Configuration hadoop = SparkHadoopUtil.get().newConfiguration(conf);
      Path pattern = new Path(arguments[1], "*" + application + "*");
      FileSystem files = pattern.getFileSystem(hadoop);
      for (FileStatus log : files.globStatus(pattern)) {
        FileUtil.copy(files, log.getPath(), new File(events, log.getPath().getName()), false, hadoop);
      }
    }
    FsHistoryProvider provider = new FsHistoryProvider(conf);
    HistoryServer server = new HistoryServer(conf, provider, HistoryServer$.MODULE$.createSecurityManager(conf), 0);
    server.bind();
    provider.start();
    while (provider.getLastUpdatedTime() <= 0 || provider.getEventLogsUnderProcess() > 0) {
      Thread.sleep(20);
    }
    if (provider.getApplicationInfo(application).isEmpty()) {
      throw new IllegalStateException("there is no event log of " + application);
    }
    Facts.tell("ui", "http://127.0.0.1:" + server.boundPort() + "/history/" + application + "/ " + UiGuard.KEY);
    UiGuard.lastUsedAt = System.currentTimeMillis();
    while (System.currentTimeMillis() - UiGuard.lastUsedAt < 1000 * Long.parseLong(arguments[2])) {
      Thread.sleep(1000);
    }
    System.exit(0);
  }
}
