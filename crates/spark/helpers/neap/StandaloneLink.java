package neap;

import org.apache.spark.SecurityManager;
import org.apache.spark.deploy.Command;
import org.apache.spark.deploy.DeployMessages;
import org.apache.spark.deploy.DriverDescription;
import org.apache.spark.deploy.master.DriverInfo;
import org.apache.spark.deploy.master.WorkerInfo;
import org.apache.spark.internal.config.package$;
import org.apache.spark.rpc.RpcAddress$;
import org.apache.spark.rpc.RpcEndpointRef;
import org.apache.spark.rpc.RpcEnv;
import org.apache.spark.rpc.RpcEnv$;
import scala.collection.immutable.List;
import scala.collection.immutable.Map;
import scala.reflect.ClassTag$;

/** Spark Standalone, at the address that applications use, so that it needs no REST server and no other port. */
@SuppressWarnings({"rawtypes", "unchecked"})
public final class StandaloneLink extends Link {
  private RpcEnv rpc;
  private RpcEndpointRef leader;

  private Object ask(Object message) {
    return leader.askSync(message, ClassTag$.MODULE$.Object());
  }

  /** Also finds out which of several masters leads just now. */
  private DeployMessages.MasterStateResponse state() throws Exception {
    if (rpc == null) {
      SecurityManager security = new SecurityManager(conf, scala.Option.empty(), package$.MODULE$.AUTH_SECRET_FILE());
      rpc = RpcEnv$.MODULE$.create("neap", "localhost", 0, conf, security, true);
    }
    Exception failure = new IllegalStateException("no master is the leader");
    for (String address : conf.get("spark.master").substring("spark://".length()).split(",")) {
      try {
        leader = rpc.setupEndpointRef(RpcAddress$.MODULE$.fromSparkURL("spark://" + address), "Master");
        DeployMessages.MasterStateResponse state = (DeployMessages.MasterStateResponse) ask(message("RequestMasterState"));
        if (state.status().toString().equals("ALIVE")) {
          return state;
        }
      } catch (Exception error) {
        failure = error;
      }
    }
    throw failure;
  }

  private static Object message(String name) throws Exception {
    return Class.forName(DeployMessages.class.getName() + "$" + name + "$").getField("MODULE$").get(null);
  }

  private String mark() {
    return "-Dspark.neap.tag=" + tag();
  }

  private DriverInfo driver(DeployMessages.MasterStateResponse state) {
    for (DriverInfo[] drivers : new DriverInfo[][] {state.activeDrivers(), state.completedDrivers()}) {
      for (DriverInfo driver : drivers) {
        if (driver.desc().command().javaOpts().contains(mark())) {
          return driver;
        }
      }
    }
    return null;
  }

  @Override
  String find() throws Exception {
    DriverInfo driver = driver(state());
    return driver == null ? null : driver.id();
  }

  private static List list(String[] words) {
    List list = scala.collection.immutable.Nil$.MODULE$;
    for (int at = words.length - 1; at >= 0; at--) {
      list = list.$colon$colon(words[at]);
    }
    return list;
  }

  @Override
  String submit(String bundle) throws Exception {
    Map variables = scala.collection.immutable.Map$.MODULE$.empty();
    for (String entry : words("variables")) {
      String[] parts = entry.split("=", 2);
      variables = (Map) variables.updated(parts[0], parts[1]);
    }
    List arguments = list(new String[] {"{{WORKER_URL}}", "{{USER_JAR}}", "neap.Shipped", "{{USER_JAR}}", bundle});
    Command command = new Command("org.apache.spark.deploy.worker.DriverWrapper", arguments, variables,
        list(words("class_path")), list(words("library_path")), list(words("java_options")).$colon$colon(mark()));
    DriverDescription driver = new DriverDescription(bundle + "/neap-bundle.jar", ((Number) application.get("memory")).intValue(),
        ((Number) application.get("cores")).intValue(), false, command, list(new String[0]));
    state();
    DeployMessages.SubmitDriverResponse reply =
        (DeployMessages.SubmitDriverResponse) ask(new DeployMessages.RequestSubmitDriver(driver));
    if (!reply.success()) {
      throw new IllegalStateException(reply.message());
    }
    return (String) reply.driverId().get();
  }

  @Override
  void describe(String id, java.util.Map<String, Object> reply) throws Exception {
    DeployMessages.MasterStateResponse state = state();
    DeployMessages.DriverStatusResponse status =
        (DeployMessages.DriverStatusResponse) ask(new DeployMessages.RequestDriverStatus(id));
    reply.put("state", status.found() ? status.state().get().toString() : "FORGOTTEN");
    reply.put("message", status.exception().isDefined() ? status.exception().get().toString() : null);
    for (WorkerInfo worker : state.workers()) {
      if (status.workerId().contains(worker.id())) {
        reply.put("log", worker.webUiAddress() + "/logPage/?driverId=" + id);
      }
    }
  }

  @Override
  void kill(String id) throws Exception {
    state();
    ask(new DeployMessages.RequestKillDriver(id));
  }
}
