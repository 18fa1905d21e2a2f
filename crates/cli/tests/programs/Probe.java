import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.apache.spark.SparkContext;
import org.apache.spark.SparkFiles;
import org.apache.spark.api.java.JavaSparkContext;

/** As probe.py, but it fails by an exception. */
public final class Probe {
  private Probe() {}

  public static void main(String[] arguments) {
    String ending = arguments[0];
    String directory = arguments[1];
    var spark = new JavaSparkContext(SparkContext.getOrCreate());
    long driver = ProcessHandle.current().pid();
    String text = spark.parallelize(List.of(1), 1).map(one -> {
      System.err.println("the executor speaks");
      Files.writeString(Path.of(directory, "pids"), driver + "\n" + ProcessHandle.current().pid() + "\n");
      while (!Files.exists(Path.of(directory, "go"))) {
        Thread.sleep(20);
      }
      return Files.readString(Path.of(SparkFiles.get("words.txt")));
    }).first();
    System.out.println(spark.version().substring(0, 3) + " " + text + " " + System.getenv("NEAP_QUEUE"));
    if (ending.equals("linger")) {
      new Thread(() -> new java.util.concurrent.Semaphore(0).acquireUninterruptibly()).start();
    } else if (ending.equals("fail")) {
      throw new IllegalStateException("the driver gives up");
    }
  }
}
