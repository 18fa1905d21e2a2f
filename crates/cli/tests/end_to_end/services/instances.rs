//! Checks, volumes, logs and commands of single instances.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::json;

use super::{web, with_web};
use crate::harness::{Neap, Outcome, is_alive, kill, until};

#[test]
fn an_unready_instance_leaves_discovery_and_an_unhealthy_one_is_restarted() {
    let neap = with_web(Neap::new());
    let checks = "ready: {http: /ready, every: 100ms}, health: {run: 'echo $PORT is sick; ! rm $HERE/sick', every: 100ms, failures: 1}";
    neap.deploy(&web("one", &format!("ports: [http], {checks}"))).expect(0);
    let (pid, port) = (neap.instance_pid("web", 0), neap.service("web")["endpoints"][0].clone());
    neap.write(&format!("fail-ready-{pid}"), "");
    until(|| neap.service("web")["endpoints"] == json!([]));
    assert!(neap.ok("why web").contains("500 Internal Server Error"));
    kill(neap.server_pid());
    fs::remove_file(neap.path(&format!("fail-ready-{pid}"))).unwrap();
    until(|| neap.service("web")["endpoints"][0] == port);
    neap.write("sick", "");
    until(|| neap.members("web", "attempt") == [2] && neap.service("web")["state"] == "ready");
    let first = &neap.attempts("r1")[0];
    assert!(!is_alive(pid) && first["cause"] == "unhealthy", "{first}");
    assert!(
        first.to_string().contains(&format!("{} is sick", port.as_str().unwrap().split(':').nth(1).unwrap())),
        "{first}"
    );
}

#[test]
fn v3_a_volume_outlasts_kills_upgrades_reboots_and_its_service() {
    let neap = Neap::new();
    let store = |version: u32| {
        format!(
            "{{kind: Service, name: db, instances: 2, stateful: true, ports: {{peer: tcp}},
              config: {{etc/peers: \"{{{{ peers | '{{instance}}={{peer}}' }}}}\"}},
              run: 'echo {version} $NEAP_START >> $NEAP_DATA/starts; touch up; exec sleep 1000', ready: {{run: test -e up}}}}"
        )
    };
    let starts = || neap.call("exec db --index 1 -- sh -c 'test -e up && cat $NEAP_DATA/starts'").stdout;
    neap.deploy(&store(1)).expect(0);
    let peers = neap.ok("exec db -- cat etc/peers");
    assert_eq!(
        format!("{}\n", peers.replace("db-0=", "127.0.0.1:").replace("db-1=", "127.0.0.1:")),
        neap.ok("exec db -- printenv NEAP_PEERS")
    );
    kill(neap.instance_pid("db", 1));
    until(|| starts() == "1 first\n1 recovery\n");
    neap.deploy(&store(2)).expect(0);
    // As a reboot does.
    let all = [
        vec![neap.server_pid()],
        neap.keeper_pids(),
        vec![neap.instance_pid("db", 0), neap.instance_pid("db", 1)],
    ];
    all.concat().into_iter().for_each(|pid| _ = Command::new("kill").args(["-9", &pid.to_string()]).output());
    until(|| starts() == "1 first\n1 recovery\n2 recovery\n2 recovery\n");
    let volume = std::path::PathBuf::from(neap.members("db", "volume")[1].as_str().unwrap());
    assert!(
        neap.ok("delete service db")
            .contains("its volumes stay until `neap delete service default/db --data`")
    );
    neap.ok("wait db");
    neap.deploy(&store(3)).expect(0);
    assert!(starts().ends_with("2 recovery\n3 recovery\n") && neap.ok("exec db -- cat etc/peers") == peers);
    neap.ok("delete service db --data");
    until(|| neap.json("get services") == json!([]));
    assert!(!volume.exists());
}

#[test]
fn exec_has_the_instances_surroundings_and_gives_its_commands_input_output_and_code() {
    let neap = Neap::new();
    neap.call_with_input("secret set key", "sesame").expect(0);
    neap.deploy("{kind: Service, name: app, instances: 2, run: sleep 1000, env: {KEY: {secret: key}}}")
        .expect(0);
    let outcome = neap.call_with_input(
        "exec app --index 1 -- sh -c 'cat; echo $NEAP_INSTANCE ${#KEY} >&2; exit 9'",
        "some input",
    );
    assert_eq!(
        (outcome.code, outcome.stdout.as_str(), outcome.stderr.as_str()),
        (9, "some input", "app-1 6\n")
    );
    assert_eq!(neap.ok("exec app -- head -c 5000000 /dev/zero").len(), 5_000_000);
    neap.call("exec app --index 2 -- true").expect(3).says("no such instance");
    assert_ne!(neap.call("exec app -- no-such-program").says("no-such-program").code, 0);
    let command = format!("exec app -- sh -c 'echo $$ > {}; exec sleep 1000'", neap.path("pids").display());
    let mut client = neap.command(&command).stdin(fs::File::open("/dev/zero").unwrap()).spawn().unwrap();
    let pid = neap.pids("pids", 1)[0];
    client.kill().and_then(|()| client.wait()).unwrap();
    until(|| !is_alive(pid));
    assert_eq!(neap.json("audit")[0]["detail"], "`sh` in instance 0");
}

#[test]
fn a_services_output_and_its_log_files_stay_within_their_bounds() {
    let neap = Neap::with_settings("{log_file_size: 1Mi, log_files: 2}");
    let chatter = "exec 3> $NEAP_LOG_DIR/app.log; seq 2000000; seq 2000000 >&3; echo $NEAP_LOG_DIR > $HERE/folder; exec sleep 1000";
    neap.deploy(&format!("{{kind: Service, name: app, run: '{chatter}'}}")).expect(0);
    until(|| neap.read("folder").ends_with('\n'));
    let file = format!("{}/app.log", neap.read("folder").trim());
    until(|| fs::metadata(&file).unwrap().blocks() / 2 < 2100);
    assert!(fs::read_to_string(&file).unwrap().ends_with("1999999\n2000000\n"));
    let stored = Outcome::of(Command::new("du").arg("-sk").arg(neap.home.join("logs"))).stdout;
    assert!(stored.split('\t').next().unwrap().parse::<u32>().unwrap() < 3200, "{stored}");
    assert!(neap.ok("logs app").ends_with("2000000\n"));
}

#[test]
fn one_command_deploys_servers_from_an_archive() {
    let neap = with_web(Neap::new());
    Outcome::of(neap.program("tar").args(["czf", "web-1.tar.gz", "web.py"])).expect(0);
    let command = "deploy web web-1.tar.gz -n 3 --cpu 0.1 --port http";
    neap.call(&format!("{command} -- python3 web.py one '{{{{ data }}}}'")).expect(0).says("3 of 3 ready");
    let third = neap.service("web")["endpoints"][2].as_str().unwrap().to_string();
    assert_eq!(super::fetch(&third, "any", &[]), "one 2 200");
    assert_eq!(neap.call(&format!("{command} --print -- x")).json()["placement"], json!({"unique": "node"}));
}
