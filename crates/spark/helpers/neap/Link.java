package neap;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.spark.SparkConf;

/**
 * Speaks an outside cluster's own protocol, with its failover and its authentication. It decides nothing.
 *
 * <p>Each line on stdin and stdout is JSON. The first describes the application; each later one is a request.
 */
public abstract class Link {
  final SparkConf conf = new SparkConf(false);
  Map<?, ?> application;

  public static void main(String[] arguments) throws Exception {
    PrintStream replies = System.out;
    System.setOut(System.err);
    BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
    ObjectMapper json = new ObjectMapper();
    Link link = (Link) Class.forName(arguments[0]).getConstructor().newInstance();
    link.application = (Map<?, ?>) json.readValue(requests.readLine(), Map.class);
    for (String setting : link.words("conf")) {
      link.conf.set(setting.split("=", 2)[0], setting.split("=", 2)[1]);
    }
    for (String line = requests.readLine(); line != null; line = requests.readLine()) {
      Map<String, Object> reply = new HashMap<String, Object>();
      try {
        link.answer((Map<?, ?>) json.readValue(line, Map.class), reply);
      } catch (Exception error) {
        reply.put("error", error.getCause() == null ? error.toString() : error + "; " + error.getCause());
      }
      replies.write(json.writeValueAsBytes(reply));
      replies.println();
    }
    System.exit(0);
  }

  private void answer(Map<?, ?> request, Map<String, Object> reply) throws Exception {
    String verb = (String) request.get("verb");
    String id = (String) request.get("id");
    if (verb.equals("find")) {
      reply.put("id", find());
    } else if (verb.equals("submit")) {
      reply.put("id", submit((String) request.get("bundle")));
    } else if (verb.equals("status")) {
      describe(id, reply);
    } else if (verb.equals("kill")) {
      kill(id);
    } else {
      copyArchivedLog(id, (String) request.get("container"), (String) request.get("file"), (String) request.get("to"));
    }
  }

  String tag() {
    return (String) application.get("tag");
  }

  String[] words(String name) {
    return (String[]) ((List<?>) application.get(name)).toArray(new String[0]);
  }

  /** The id of the application that has the tag, or null. */
  abstract String find() throws Exception;

  abstract String submit(String bundle) throws Exception;

  /** With `state`, `message` and where its log is, as far as they are known. */
  abstract void describe(String id, Map<String, Object> reply) throws Exception;

  abstract void kill(String id) throws Exception;

  void copyArchivedLog(String id, String container, String file, String to) throws Exception {
    throw new UnsupportedOperationException("this cluster archives no logs");
  }
}
