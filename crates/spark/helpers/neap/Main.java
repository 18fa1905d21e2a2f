package neap;

import org.apache.spark.deploy.SparkSubmit;

/** Spark's own main class, and then an end to a program that only a forgotten thread keeps alive. */
public final class Main {
  private Main() {}

  public static void main(String[] arguments) {
    int code = 1;
    try {
      SparkSubmit.main(arguments);
      code = 0;
    } finally {
      Lingering.endWith(code);
    }
  }
}
