package neap;

import org.apache.hadoop.util.ShutdownHookManager;

/** Ends a program whose main has returned, once its other threads have stopped using Spark. */
public final class Lingering extends Thread implements Thread.UncaughtExceptionHandler {
  private static final long PATIENCE_MILLIS = 10000;
  private static boolean isWatching;

  private final Thread main;
  private volatile int code;

  private Lingering(Thread main, int code) {
    super("neap-lingering");
    this.main = main;
    this.code = code;
    setDaemon(true);
  }

  static void endWith(int code) {
    new Lingering(null, code).start();
  }

  /** For an image's entrypoint, which runs Spark's main class and not Neap's. */
  static synchronized void watchMain() {
    for (Object any : Thread.getAllStackTraces().keySet()) {
      if (!isWatching && ((Thread) any).getName().equals("main")) {
        Lingering watcher = new Lingering((Thread) any, 0);
        watcher.main.setUncaughtExceptionHandler(watcher);
        watcher.start();
        isWatching = true;
      }
    }
  }

  @Override
  public void uncaughtException(Thread thread, Throwable error) {
    code = 1;
    thread.getThreadGroup().uncaughtException(thread, error);
  }

  /** Python asks this too. */
  public static boolean isOverdue(long returnedAt) {
    return !"false".equalsIgnoreCase(System.getProperty("spark.submit.callSystemExitOnMainExit"))
        && System.currentTimeMillis() - Math.max(returnedAt, Listener.lastBusyAt()) > PATIENCE_MILLIS;
  }

  @Override
  public void run() {
    while (main != null && main.isAlive()) {
      java.util.concurrent.locks.LockSupport.parkNanos(500000000L);
    }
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
