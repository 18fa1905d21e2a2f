package neap;

import org.apache.hadoop.util.ShutdownHookManager;

/** Ends a program whose main has returned, once its other threads have stopped using Spark. */
public final class Lingering extends Thread {
  private static final long PATIENCE_MILLIS = 10000;

  private final int code;

  private Lingering(int code) {
    super("neap-lingering");
    this.code = code;
  }

  static void endWith(int code) {
    Thread watcher = new Lingering(code);
    watcher.setDaemon(true);
    watcher.start();
  }

  /** Python asks this too. */
  public static boolean isOverdue(long returnedAt) {
    return !"false".equalsIgnoreCase(System.getProperty("spark.submit.callSystemExitOnMainExit"))
        && System.currentTimeMillis() - Math.max(returnedAt, Listener.lastBusyAt()) > PATIENCE_MILLIS;
  }

  @Override
  public void run() {
    long returnedAt = System.currentTimeMillis();
    while (!isOverdue(returnedAt)) {
      java.util.concurrent.locks.LockSupport.parkNanos(500000000L);
    }
    if (!ShutdownHookManager.get().isShutdownInProgress()) {
      System.err.println("[neap: main has returned and Spark is idle, so its other threads are stopped]");
      System.exit(code);
    }
  }
}
