package neap;

import java.io.File;
import java.lang.reflect.Field;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.Properties;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.logging.log4j.LogManager;
import org.apache.logging.log4j.core.LoggerContext;
import org.apache.spark.deploy.SparkHadoopUtil$;
import org.apache.spark.internal.Logging$;
import org.apache.spark.sql.SparkSession;

/**
 * Warms up, forgets that it did, and runs one application: DIRECTORY QUIET_LOG_CONFIGURATION.
 *
 * <p>A byte on stdin says that the file `order` is there: the late variables, an empty word, and the arguments.
 */
public final class Standby extends Thread {
  private static final Field LOG_LEVEL = field(Logging$.class, "defaultRootLevel");
  private static final Field HADOOP_SETTINGS = field(SparkHadoopUtil$.class, "bitmap$0");
  private static final Field FILE_SYSTEMS = field(FileSystem.class, "FILE_SYSTEMS_LOADED");

  private final File directory;
  private volatile boolean hasWarmedUp;

  private Standby(File directory) {
    super("neap-warm-up");
    this.directory = directory;
  }

  public static void main(String[] arguments) throws Exception {
    File directory = new File(arguments[0]);
    LateVariables variables = new LateVariables();
    Properties before = (Properties) System.getProperties().clone();
    LoggerContext logging = (LoggerContext) LogManager.getContext(null, false, java.net.URI.create(arguments[1]));

    Standby warmUp = new Standby(directory);
    // In a release whose state it does not know how to reset, it does not warm up.
    if (LOG_LEVEL != null && HADOOP_SETTINGS != null && FILE_SYSTEMS != null) {
      // On a thread of its own, so that what it leaves in thread-locals goes with it.
      warmUp.setContextClassLoader(new ApplicationLoader(Thread.currentThread()));
      warmUp.start();
      warmUp.join();
      forget(before);
    }
    if (System.in.available() == 0 && !(warmUp.hasWarmedUp && new File(directory, "ready").createNewFile())) {
      System.exit(1);
    }
    if (System.in.read() < 0) {
      System.exit(0);
    }

    File order = new File(directory, "order");
    String[] words = new String(Files.readAllBytes(order.toPath()), "UTF-8").split("\0", -1);
    Files.delete(order.toPath());
    int gap = Arrays.asList(words).indexOf("");
    variables.set((String[]) Arrays.copyOfRange(words, 0, gap));
    logging.setConfigLocation(null);
    Main.main((String[]) Arrays.copyOfRange(words, gap + 1, words.length));
  }

  @Override
  public void run() {
    try {
      WarmUp.untilClaimed(directory);
      hasWarmedUp = true;
    } catch (Exception error) {
      // The application can still run, and meets the same trouble by itself if it is real.
      hasWarmedUp = false;
    }
  }

  /** Each of these would keep the warm-up's settings, and silently ignore the application's. */
  private static void forget(Properties before) throws Exception {
    SparkSession.clearActiveSession();
    SparkSession.clearDefaultSession();
    for (Object name : System.getProperties().keySet().toArray()) {
      if (name.toString().startsWith("spark.") && !before.containsKey(name)) {
        System.clearProperty(name.toString());
      }
    }
    FileSystem.closeAll();
    UserGroupInformation.reset();
    org.apache.spark.util.Utils$.MODULE$.clearLocalRootDirs();
    Logging$.MODULE$.uninitialize();
    LOG_LEVEL.set(Logging$.MODULE$, null);
    // Scala notes there which lazy values it has made.
    boolean isFlag = HADOOP_SETTINGS.getType() == Boolean.TYPE;
    HADOOP_SETTINGS.set(SparkHadoopUtil$.MODULE$, isFlag ? (Object) Boolean.FALSE : (Object) Byte.valueOf((byte) 0));
    FILE_SYSTEMS.set(null, Boolean.FALSE);
  }

  /** Scala may put its owner's name before a field's. */
  private static Field field(Class<?> type, String name) {
    for (Field field : type.getDeclaredFields()) {
      if (field.getName().endsWith(name)) {
        field.setAccessible(true);
        return field;
      }
    }
    return null;
  }
}
