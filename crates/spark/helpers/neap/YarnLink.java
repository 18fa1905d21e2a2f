package neap;

import java.io.FileOutputStream;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.records.ApplicationAttemptReport;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationReport;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.logaggregation.ContainerLogsRequest;
import org.apache.hadoop.yarn.logaggregation.filecontroller.LogAggregationFileControllerFactory;
import org.apache.spark.deploy.SparkHadoopUtil;
import org.apache.spark.deploy.SparkSubmit;

/** YARN, through Hadoop's client. */
public final class YarnLink extends Link {
  private YarnClient client;

  private YarnClient client() throws Exception {
    if (client == null) {
      YarnConfiguration hadoop = new YarnConfiguration(SparkHadoopUtil.get().newConfiguration(conf));
      if (conf.contains("spark.kerberos.principal") && conf.contains("spark.kerberos.keytab")) {
        UserGroupInformation.loginUserFromKeytab(conf.get("spark.kerberos.principal"), conf.get("spark.kerberos.keytab"));
      }
      client = YarnClient.createYarnClient();
      client.init(hadoop);
      client.start();
    }
    return client;
  }

  @Override
  String find() throws Exception {
    List<ApplicationReport> found = client().getApplications(null, null, Collections.singleton(tag()));
    return found.isEmpty() ? null : ((ApplicationReport) found.get(0)).getApplicationId().toString();
  }

  @Override
  String submit(String bundle) throws Exception {
    new SparkSubmit().doSubmit(words("arguments"));
    return find();
  }

  @Override
  void describe(String id, Map<String, Object> reply) throws Exception {
    ApplicationReport report;
    try {
      report = client().getApplicationReport(ApplicationId.fromString(id));
    } catch (org.apache.hadoop.yarn.exceptions.ApplicationNotFoundException unknown) {
      reply.put("state", "FORGOTTEN");
      return;
    }
    String state = report.getYarnApplicationState().name();
    reply.put("state", state.equals("FINISHED") ? report.getFinalApplicationStatus().name() : state);
    reply.put("message", report.getDiagnostics());
    reply.put("archives_logs", client().getConfig().getBoolean(YarnConfiguration.LOG_AGGREGATION_ENABLED, false));
    if (report.getCurrentApplicationAttemptId() != null) {
      ApplicationAttemptReport attempt = client().getApplicationAttemptReport(report.getCurrentApplicationAttemptId());
      ContainerId driver = attempt.getAMContainerId();
      try {
        reply.put("log", driver == null ? null : client().getContainerReport(driver).getLogUrl());
      } catch (org.apache.hadoop.yarn.exceptions.YarnException gone) {
        reply.put("container", driver.toString());
        reply.put("nodes", nodeAddresses());
      }
    }
  }

  /** YARN forgets where a container was as soon as it has ended. */
  private String nodeAddresses() throws Exception {
    StringBuilder addresses = new StringBuilder();
    for (Object node : client().getNodeReports()) {
      addresses.append(((org.apache.hadoop.yarn.api.records.NodeReport) node).getHttpAddress()).append(' ');
    }
    return addresses.toString();
  }

  @Override
  void kill(String id) throws Exception {
    client().killApplication(ApplicationId.fromString(id), "Neap stopped it");
  }

  @Override
  void copyArchivedLog(String id, String container, String file, String to) throws Exception {
    ContainerLogsRequest request = new ContainerLogsRequest();
    request.setAppId(ApplicationId.fromString(id));
    request.setAppOwner(client().getApplicationReport(request.getAppId()).getUser());
    request.setContainerId(container);
    request.setLogTypes(Collections.singleton(file));
    request.setBytes(Long.MAX_VALUE);
    FileOutputStream out = new FileOutputStream(to);
    try {
      new LogAggregationFileControllerFactory(client().getConfig())
          .getFileControllerForRead(request.getAppId(), request.getAppOwner())
          .readAggregatedLogs(request, out);
    } finally {
      out.close();
    }
  }
}
