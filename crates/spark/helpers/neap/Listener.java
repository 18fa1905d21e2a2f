package neap;

import java.util.concurrent.atomic.AtomicInteger;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkContext;
import org.apache.spark.SparkContext$;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerApplicationEnd;
import org.apache.spark.scheduler.SparkListenerApplicationStart;
import org.apache.spark.scheduler.SparkListenerExecutorAdded;
import org.apache.spark.scheduler.SparkListenerJobEnd;
import org.apache.spark.scheduler.SparkListenerJobStart;
import scala.Option;

/** Notes an application's id, UI and executors, and whether it is busy. */
public final class Listener extends SparkListener implements Runnable {
  private static final AtomicInteger JOBS = new AtomicInteger();
  private static volatile long lastJobEndedAt;

  private final SparkConf conf;
  private volatile boolean hasEnded;

  public Listener(SparkConf conf) {
    this.conf = conf;
    if (conf.getBoolean("spark.neap.watchMain", false)) {
      Lingering.watchMain();
    }
  }

  static long lastBusyAt() {
    return JOBS.get() > 0 ? System.currentTimeMillis() : lastJobEndedAt;
  }

  @Override
  public void onApplicationStart(SparkListenerApplicationStart event) {
    Facts.tell("application", conf.getAppId());
    if (conf.getBoolean("spark.eventLog.enabled", false)) {
      Facts.tell("events", (String) conf.get(org.apache.spark.internal.config.package$.MODULE$.EVENT_LOG_DIR()));
    }
    Thread waiter = new Thread(this, "neap-ui");
    waiter.setDaemon(true);
    waiter.start();
  }

  /** The context is not to be had until it is whole, which on YARN is once it has executors. */
  @Override
  public void run() {
    while (!hasEnded && SparkContext$.MODULE$.getActive().isEmpty()) {
      java.util.concurrent.locks.LockSupport.parkNanos(20000000L);
    }
    Option<SparkContext> context = SparkContext$.MODULE$.getActive();
    if (context.isDefined() && ((SparkContext) context.get()).uiWebUrl().isDefined()) {
      Facts.tell("ui", address((String) ((SparkContext) context.get()).uiWebUrl().get()) + "/ " + UiGuard.KEY);
    }
  }

  /** On YARN a UI answers only through the cluster's proxy. */
  private String address(String own) {
    for (scala.Tuple2<String, String> setting : conf.getAll()) {
      if (((String) setting._1()).endsWith(".param.PROXY_URI_BASES")) {
        return ((String) setting._2()).split(",")[0];
      }
    }
    return own;
  }

  @Override
  public void onExecutorAdded(SparkListenerExecutorAdded event) {
    Option<String> log = event.executorInfo().logUrlMap().get("stdout");
    if (log.isDefined() && !"driver".equals(event.executorId())) {
      Facts.tell("executor", event.executorId() + " " + log.get());
    }
  }

  @Override
  public void onJobStart(SparkListenerJobStart event) {
    JOBS.incrementAndGet();
  }

  @Override
  public void onJobEnd(SparkListenerJobEnd event) {
    lastJobEndedAt = System.currentTimeMillis();
    JOBS.decrementAndGet();
  }

  @Override
  public void onApplicationEnd(SparkListenerApplicationEnd event) {
    hasEnded = true;
    JOBS.set(0);
  }
}
