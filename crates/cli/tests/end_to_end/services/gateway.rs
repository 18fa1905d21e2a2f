//! What callers meet: tokens, protocols, retries, starts on demand, and a gateway of its own.

use std::io::{BufRead, BufReader};
use std::process::Child;

use serde_json::json;

use super::load::answers_during;
use super::{WEB, fetch, web, with_web};
use crate::api::Api;
use crate::harness::{Neap, Outcome, kill, until};
use crate::spark::python_package;
use crate::spark::servers::free_ports;
use crate::tls::write_certificates;

/// `neap gateway`.
struct Own {
    process: Child,
    address: String,
}

impl Own {
    fn start(neap: &Neap, options: &str) -> Self {
        let mut process = neap.spawn(&format!("gateway --listen 127.0.0.1:0 {options}"));
        let line = BufReader::new(process.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let port: String =
            line.split("127.0.0.1:").nth(1).expect(&line).chars().take_while(char::is_ascii_digit).collect();
        Self { process, address: format!("127.0.0.1:{port}") }
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn bearer(neap: &Neap) -> String {
    format!("-HAuthorization: Bearer {}", neap.ok("token").trim())
}

#[test]
fn a_service_needs_a_token_unless_it_is_public_and_never_sees_it() {
    let (neap, fields) = (with_web(Neap::new()), "queue: retail/search, ports: [http]");
    neap.deploy(&format!("{{kind: Queue, name: retail/search}}\n---\n{}", web("one", fields))).expect(0);
    let (gateway, url) = (neap.gateway(), "web.search.retail.localhost/headers");
    assert!(fetch(&gateway, url, &[]).ends_with("`neap ui retail/search/web` prints\n 401"));
    assert!(fetch(&gateway, url, &[&bearer(&neap.user("ann"))]).ends_with(" 403"));
    let seen = fetch(&gateway, url, &[&bearer(&neap)]);
    assert!(
        seen.ends_with(" 200") && seen.contains("x-forwarded-for: 127.0.0.1") && !seen.contains("Bearer"),
        "{seen}"
    );
    let jar = neap.path("cookies").display().to_string();
    assert_eq!(fetch(&gateway, neap.ok("ui web").trim(), &["-L", "-c", &jar]), "one 0 200");
    let seen = fetch(&gateway, url, &["-b", &jar]);
    assert!(seen.ends_with(" 200") && !seen.contains("neap_pass"), "{seen}");

    neap.deploy(&web("one", &format!("{fields}, public: true"))).expect(0);
    until(|| fetch(&gateway, url, &["-HAuthorization: Bearer its-own"]).contains("Bearer its-own"));
    neap.ok("delete service web");
    until(|| fetch(&gateway, url, &[]).ends_with(" 404"));
}

#[test]
fn only_a_request_that_can_do_no_harm_is_sent_twice() {
    let neap = with_web(Neap::new());
    neap.deploy(&web("one", "instances: 2, public: true, ports: [http]")).expect(0);
    let (gateway, url) = (neap.gateway(), format!("{WEB}/drop"));
    assert!(
        fetch(&gateway, &url, &["-d", "pay"]).ends_with(" 502")
            && fetch(&gateway, &url, &[]).ends_with(" 502")
    );
    assert_eq!(neap.read("dropped"), "POST\nGET\nGET\nGET\n");
    (0..2).for_each(|index| kill(neap.instance_pid("web", index)));
    neap.write("large", &"0123456789".repeat(2_000_000));
    let echoed =
        fetch(&gateway, WEB, &["-HExpect:", "--data-binary", &format!("@{}", neap.path("large").display())]);
    assert!(echoed == neap.read("large") + " 200", "{}", &echoed[..echoed.len().min(100)]);
}

#[test]
fn websockets_and_grpc_streams_pass_with_a_token() {
    let (neap, packages) = (Neap::new(), python_package("protocols", &["grpcio==1.*", "websockets==15.*"]));
    neap.write("protocols.py", include_str!("../../programs/protocols.py"));
    let service = |name: &str, protocol: &str| json!({"kind": "Service", "name": name, "run": ["python3", "$HERE/protocols.py", name], "env": {"PYTHONPATH": packages}, "ports": {"main": protocol}});
    neap.deploy(&format!("{}\n---\n{}", service("grpc", "http2"), service("websocket", "http"))).expect(0);
    let mut caller = neap.program("python3");
    caller.env("PYTHONPATH", &packages).args([
        "protocols.py",
        neap.gateway().rsplit(':').next().unwrap(),
        neap.ok("token").trim(),
    ]);
    assert_eq!(
        Outcome::of(&mut caller).expect(0).stdout,
        "over a WebSocket\nover\ngRPC\nOUT_OF_RANGE that was all\n"
    );
}

#[test]
fn a_tcp_port_stays_while_instances_change_and_a_call_starts_a_service_on_demand() {
    let (neap, [port]) = (with_web(Neap::new()), free_ports());
    let fields = format!("idle: 2s, ports: {{raw: {{protocol: tcp, listen: {port}}}}}");
    neap.deploy(&web("one", &fields)).expect(2).says("a TCP caller cannot show a token");
    let (fields, door) = (format!("{fields}, public: true"), format!("127.0.0.1:{port}"));
    for version in ["one", "two"] {
        neap.deploy(&web(version, &fields)).expect(0).says("idle");
        until(|| std::net::TcpListener::bind(&door).is_err());
        assert_eq!(fetch(&door, "anything", &[]), format!("{version} 0 200"));
        until(|| neap.service("web")["state"] == "idle");
    }
    neap.apply(&web("one", &fields).replace("name: web", "name: other")).expect(2).says("is taken");
}

#[test]
fn a_gateway_of_its_own_speaks_tls_and_http2_and_routes_while_the_server_is_down() {
    let (neap, fields) = (with_web(Neap::new()), "instances: 2, public: true, ports: [http]");
    write_certificates(&neap);
    neap.deploy(&format!(
        "{}\n---\n{}",
        web("one", fields),
        web("own", "ports: [http]").replace("name: web", "name: private")
    ))
    .expect(0);
    let (plain, secure) =
        (Own::start(&neap, "--threads 1"), Own::start(&neap, "--tls-cert cert.pem --tls-key key.pem"));
    let (authority, token) = (neap.path("ca.pem").display().to_string(), bearer(&neap));
    let private = |header: &str| {
        let options = ["--cacert", &authority, "--http2", "-w", " %{http_version} %{http_code}", header];
        fetch(&secure.address, "https://private.default.localhost", &options)
    };
    assert!(private(&token) == "own 0 2 200" && private("-HAuthorization: Bearer wrong").ends_with(" 401"));
    let answers = answers_during(&format!("http://{}/work", plain.address), WEB, || {
        kill(neap.server_pid());
        assert!(
            private(&token) == "own 0 2 200" && private("-HAuthorization: Bearer wrong").ends_with(" 503")
        );
        neap.deploy(&web("two", fields)).expect(0);
        until(|| fetch(&plain.address, WEB, &[]) == "two 1 200");
    });
    assert_eq!(Vec::from_iter(answers), ["one 0", "one 1", "two 0", "two 1"]);
}

#[test]
fn endpoints_are_in_the_api_the_events_and_the_targets() {
    let neap = with_web(Neap::new());
    let (api, deploy) = (Api::of(&neap), || _ = neap.deploy(&web("one", "ports: [http, metrics]")).expect(0));
    let (_, event) = api.events(None, deploy, |event| event["service"]["state"] == "ready").pop().unwrap();
    let endpoints = &neap.members("web", "endpoints")[0];
    assert_eq!(
        (&event["service"]["endpoints"][0], &event["service"]["host"]),
        (&endpoints["http"], &WEB.into())
    );
    let metrics = &api.get("/api/v1/targets").body[1];
    assert_eq!(
        (&metrics["targets"][0], &metrics["labels"]["__meta_neap_port"]),
        (&endpoints["metrics"], &"metrics".into())
    );
}
