import java.util.List;
import java.util.SplittableRandom;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.sql.SparkSession;

/** Estimates pi by throwing darts at a quarter of a circle, with fixed seeds. */
public final class Pi {
  private static final List<Integer> SEEDS = List.of(1, 2);
  private static final int DARTS = 100_000;

  public static void main(String[] arguments) {
    SparkSession spark = SparkSession.builder().getOrCreate();
    JavaSparkContext context = new JavaSparkContext(spark.sparkContext());
    System.out.println(context.defaultParallelism() + " threads");
    int hits = context.parallelize(SEEDS, SEEDS.size()).map(Pi::hits).reduce(Integer::sum);
    System.out.println(4.0 * hits / DARTS / SEEDS.size());
    spark.stop();
  }

  private static int hits(int seed) {
    SplittableRandom random = new SplittableRandom(seed);
    int hits = 0;
    for (int dart = 0; dart < DARTS; dart++) {
      double x = random.nextDouble();
      double y = random.nextDouble();
      hits += x * x + y * y <= 1 ? 1 : 0;
    }
    return hits;
  }
}
