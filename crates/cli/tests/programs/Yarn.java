import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.reflect.Field;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.service.AbstractService;
import org.apache.hadoop.service.Service;
import org.apache.hadoop.shaded.com.google.inject.servlet.GuiceFilter;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.NodeLabel;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;
import org.apache.hadoop.yarn.server.nodemanager.webapp.WebServer;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;
import org.apache.hadoop.yarn.webapp.WebApp;

/**
 * A YARN on loopback, in the working directory, with any settings given as NAME=VALUE.
 *
 * <p>Its one node has the label `fast`, so nothing runs without that. It prints `ready` once `conf` is written, answers
 * each application id on stdin with that application's queue and state, and ends when stdin does.
 */
public final class Yarn {
  private static final String MANAGER = "yarn.resourcemanager.";
  private static final String NODE = "yarn.nodemanager.";
  private static final String QUEUES = "yarn.scheduler.capacity.";
  private static final Path HERE = Path.of("").toAbsolutePath();

  private Yarn() {}

  public static void main(String[] arguments) throws Exception {
    Thread.currentThread().setUncaughtExceptionHandler((thread, error) -> {
      error.printStackTrace();
      System.exit(1);
    });
    System.setProperty("test.build.data", HERE.toString());
    System.setProperty("java.io.tmpdir", HERE.toString());
    AbstractService.registerGlobalListener(Yarn::pinRoutes);
    var settings = settings();
    for (String setting : arguments) {
      settings.set(setting.split("=")[0], setting.split("=")[1]);
    }
    try (var yarn = new MiniYARNCluster("yarn", 1, 1, 1)) {
      yarn.init(settings);
      yarn.start();
      yarn.waitForNodeManagersToConnect(120_000);
      var manager = yarn.getResourceManager().getRMContext();
      var node = yarn.getNodeManager(0).getNMContext().getNodeId();
      manager.getNodeLabelManager().addToCluserNodeLabels(List.of(NodeLabel.newInstance("fast")));
      manager.getNodeLabelManager().replaceLabelsOnNode(Map.of(node, Set.of("fast")));
      writeConf(yarn.getConfig());
      System.out.println("ready");
      new BufferedReader(new InputStreamReader(System.in)).lines().forEach(id -> {
        var application = manager.getRMApps().get(ApplicationId.fromString(id));
        System.out.println(application.getQueue() + " " + application.getState());
      });
    }
    System.exit(0);
  }

  private static Configuration settings() throws Exception {
    var settings = new YarnConfiguration();
    settings.set("yarn.minicluster.fixed.ports", "true");
    for (String name : List.of("address", "scheduler.address", "admin.address", "resource-tracker.address")) {
      settings.set(MANAGER + name, "127.0.0.1:0");
    }
    // With port 0 here, the links to applications' UIs would name port 0.
    try (var free = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
      settings.set(MANAGER + "webapp.address", "127.0.0.1:" + free.getLocalPort());
    }
    settings.set(MANAGER + "bind-host", "127.0.0.1");
    settings.set(MANAGER + "nodemanagers.heartbeat-interval-ms", "100");
    settings.set(NODE + "bind-host", "127.0.0.1");
    settings.set(NODE + "disk-health-checker.enable", "false");
    // It looks once even so, and would refuse a disk that is nine tenths full.
    settings.set(NODE + "disk-health-checker.max-disk-utilization-per-disk-percentage", "100");
    settings.set(NODE + "pmem-check-enabled", "false");
    settings.set(NODE + "vmem-check-enabled", "false");
    settings.set(NODE + "env-whitelist", "JAVA_HOME,PATH,LANG,SPARK_LOCAL_IP");
    settings.set(NODE + "remote-app-log-dir", HERE.resolve("aggregated").toString());
    settings.set("yarn.minicluster.yarn.nodemanager.resource.memory-mb", "8192");
    settings.set("yarn.node-labels.enabled", "true");
    settings.set("yarn.node-labels.fs-store.root-dir", HERE.resolve("labels").toUri().toString());
    settings.set(QUEUES + "maximum-am-resource-percent", "1");
    settings.set(QUEUES + "root.queues", "default,etl");
    settings.set(QUEUES + "root.accessible-node-labels.fast.capacity", "100");
    for (String queue : List.of("root.default.", "root.etl.")) {
      settings.set(QUEUES + queue + "capacity", "50");
      settings.set(QUEUES + queue + "user-limit-factor", "2");
      settings.set(QUEUES + queue + "accessible-node-labels", "fast");
      settings.set(QUEUES + queue + "accessible-node-labels.fast.capacity", "50");
    }
    return settings;
  }

  private static void writeConf(Configuration all) throws Exception {
    var site = new Configuration(false);
    var shared = List.of(MANAGER + "address", MANAGER + "scheduler.address", MANAGER + "webapp.address",
        NODE + "remote-app-log-dir", "yarn.log-aggregation-enable");
    shared.forEach(name -> site.set(name, all.get(name)));
    try (var out = Files.newOutputStream(Files.createDirectory(HERE.resolve("conf")).resolve("yarn-site.xml"))) {
      site.writeXml(out);
    }
  }

  /** Guice keeps its routes in a static field, so the last web server to start would answer on every port. */
  private static void pinRoutes(Service service) {
    Class<?> type = service instanceof ResourceManager ? ResourceManager.class : WebServer.class;
    if (!type.isInstance(service) || !service.isInState(Service.STATE.STARTED)) {
      return;
    }
    try {
      var web = (WebApp) field(type, "webApp").get(service);
      for (var holder : web.httpServer().getWebAppContext().getServletHandler().getFilters()) {
        if (holder.getFilter() instanceof GuiceFilter filter) {
          field(GuiceFilter.class, "injectedPipeline").set(filter, field(GuiceFilter.class, "pipeline").get(null));
        }
      }
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(error);
    }
  }

  private static Field field(Class<?> type, String name) throws NoSuchFieldException {
    Field field = type.getDeclaredField(name);
    field.setAccessible(true);
    return field;
  }
}
