package neap;

import java.io.File;
import org.apache.spark.SparkConf;
import org.apache.spark.sql.SparkSession;

/** Work that loads and compiles what most applications use. It touches nothing outside its directory. */
public final class WarmUp {
  /** The commonest comes first, since it may be cut short. `@` stands for the directory. */
  private static final String[] STATEMENTS = {
    "SELECT id % 7 AS day, count(*), sum(id) FROM range(2000) GROUP BY 1 ORDER BY 1",
    "INSERT OVERWRITE DIRECTORY '@/trips' USING parquet SELECT id, int(id % 300) AS station,"
        + " CAST(id % 977 / 7 AS DECIMAL(12, 2)) AS fare, id * 0.37D AS km, date_add(DATE '2020-01-01', int(id % 900)) AS day,"
        + " concat('rider ', id % 5003) AS rider, char(65 + id % 3) AS kind FROM range(0, 60000, 1, 2)",
    "CREATE TEMPORARY VIEW trips USING parquet OPTIONS (path '@/trips')",
    "CREATE TEMPORARY VIEW stations AS SELECT int(id) AS station, concat('zone ', id % 11) AS zone FROM range(300)",
    "SELECT zone, year(day), sum(fare * (1 - fare / 1000)) AS takings, avg(fare), max(km) FROM trips JOIN stations USING (station)"
        + " WHERE day BETWEEN DATE '2020-03-01' AND DATE '2020-03-01' + INTERVAL '1' YEAR AND kind IN ('A', 'B')"
        + " GROUP BY 1, 2 ORDER BY takings DESC, zone LIMIT 10",
    "SELECT /*+ MERGE(b) */ a.kind, count(DISTINCT b.station), sum(CASE WHEN a.rider LIKE '%7%' THEN a.fare ELSE 0 END)"
        + " FROM trips a LEFT JOIN trips b ON a.id = b.id + 1 WHERE a.fare >= 3.5 GROUP BY 1 HAVING count(*) > 1 ORDER BY 1",
    "SELECT substring(rider, 1, 7), rank() OVER (PARTITION BY kind ORDER BY km) FROM trips t"
        + " WHERE fare > (SELECT avg(fare) FROM trips) AND EXISTS (SELECT 1 FROM trips u WHERE u.id = t.station AND u.km < 2)",
    "INSERT OVERWRITE DIRECTORY '@/zones' USING csv SELECT * FROM stations",
    "SELECT count(*) FROM csv.`@/zones`",
  };

  private WarmUp() {}

  /** Stops early once there is something on stdin. */
  public static void untilClaimed(File directory) throws Exception {
    if (System.in.available() > 0) {
      return;
    }
    File scratch = new File(directory, "warm-up");
    scratch.mkdir();
    SparkConf conf = new SparkConf(false).setMaster("local[2,4]").setAppName("warm-up");
    conf.set("spark.driver.host", "localhost").set("spark.driver.bindAddress", "127.0.0.1");
    conf.set("spark.authenticate", "true").set("spark.ui.port", "0").set("spark.ui.filters", "neap.UiGuard");
    conf.set("spark.eventLog.enabled", "true").set("spark.eventLog.dir", scratch.toURI().toString());
    conf.set("spark.eventLog.rolling.enabled", "false").set("spark.local.dir", scratch.getPath());
    conf.set("spark.sql.warehouse.dir", scratch.getPath()).set("spark.hadoop.fs.defaultFS", "file:///");
    // A JVM takes only one such factory, and it would have the warm-up's settings.
    conf.set("spark.sql.defaultUrlStreamHandlerFactory.enabled", "false");
    SparkSession spark = SparkSession.builder().config(conf).getOrCreate();
    try {
      for (int at = 0; at < STATEMENTS.length && System.in.available() == 0; at++) {
        spark.sql(STATEMENTS[at].replace("@", scratch.getPath())).collectAsList();
      }
    } finally {
      spark.stop();
      org.apache.hadoop.fs.FileUtil.fullyDelete(scratch);
    }
  }
}
