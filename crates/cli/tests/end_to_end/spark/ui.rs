//! Spark's UIs, through the gateway.

use std::fs;
use std::process::Command;

use super::{QUICK, spark_home};
use crate::api::Api;
use crate::harness::{Neap, Outcome};
use crate::tenant::as_root;

/// Tells Neap that its UI is a server of its own, which shows each request's headers and sets cookies.
const IMPOSTOR: &str = "import http.server, os
class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        for cookie in ['own=1', 'wide=1; Domain=localhost', 'neap_pass=forged']: self.send_header('Set-Cookie', cookie)
        self.end_headers()
        self.wfile.write(bytes(self.headers))
server = http.server.HTTPServer(('127.0.0.1', 0), Page)
open('../facts', 'w').write(f'ui http://127.0.0.1:{server.server_port}/ key\\n')
server.serve_forever()";

fn fetch(url: &str, options: &[&str]) -> String {
    Outcome::of(Command::new("curl").args(["--silent", "--include", "--noproxy", "*", url]).args(options))
        .expect(0)
        .stdout
}

#[test]
fn a_ui_is_an_origin_of_its_own_gets_no_credentials_and_opens_only_to_those_who_may_see_its_run() {
    as_root(|| {
        let neap = Neap::for_tenants("fast_start: false");
        neap.share_spark(&spark_home("4.1"));
        let (retail, ads) = (neap.tenant("retail", "nobody", ""), neap.tenant("ads", "daemon", ""));
        retail.write("app.py", IMPOSTOR);
        retail.submit("{kind: Job, name: app, spark: {main: app.py}}");
        let (link, api) = (retail.ok("ui r1"), Api::of(&retail));
        let (site, ticket) = link.trim().split_once('?').unwrap();
        assert!(site.starts_with("http://r1.ui.localhost:") && !api.url.contains("r1."));

        let signed_in = fetch(link.trim(), &[]);
        let pass = signed_in.split("set-cookie: ").nth(1).unwrap().split(';').next().unwrap();
        let (cookie, bearer) =
            (format!("-HCookie: {pass}; own=1"), format!("-HAuthorization: Bearer {}", api.token));
        for proof in [&cookie, &bearer] {
            let page = fetch(site, &[proof]).to_lowercase();
            assert!(page.contains("x-neap-key: key") && page.contains("set-cookie: own=1"), "{page}");
            assert!(
                !["neap_pass", "authorization", "domain"].iter().any(|word| page.contains(word)),
                "{page}"
            );
        }

        let others = format!("-HAuthorization: Bearer {}", Api::of(&ads).token);
        let other_site = site.replace("r1.", "r1-1.");
        for (url, options, status) in [
            (site.to_string(), vec![], "401"),
            (site.into(), vec![&*others], "404"),
            (site.into(), vec![&cookie, "-HOrigin: http://r2.ui.localhost"], "403"),
            (other_site.clone(), vec![&cookie], "401"),
            (format!("{other_site}?{ticket}"), vec![], "401"),
            (format!("{}/api/v1/runs", api.url), vec![&cookie], "401"),
        ] {
            assert_eq!(&fetch(&url, &options)[9..12], status, "{url} {options:?}");
        }
        ads.call("ui r1").says("there is no run r1");
        neap.ok("user delete retail");
        assert_eq!(&fetch(site, &[&cookie])[9..12], "401");
    });
}

/// The page once its scripts have run.
fn in_a_browser(neap: &Neap, url: &str) -> String {
    let options = "--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server --disable-sync \
        --disable-background-networking --disable-component-update --virtual-time-budget=10000 --dump-dom";
    let mut chromium = neap.program("chromium");
    chromium.args(options.split(' ')).args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg("--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND");
    Outcome::of(chromium.arg(format!("--user-data-dir={}", neap.path("browser").display())).arg(url))
        .expect(0)
        .stdout
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn one_link_shows_a_run_in_a_browser_while_it_runs_and_afterwards() {
    let neap = Neap::with_spark("4.1");
    let client = neap.spawn(&neap.probe(
        &format!("--log-level warn --driver-java-options '{QUICK}'"),
        "probe.py",
        "return",
    ));
    neap.pids("pids", 2);
    let link = neap.ok("ui r1").trim().to_string();
    let page = in_a_browser(&neap, &link);
    assert!(page.contains("Active Jobs (1)") && !page.contains("(kill)"), "{page}");

    let facts = fs::read_to_string(neap.home.join("tasks/r1-1/facts")).unwrap();
    let direct = facts.split("ui ").nth(1).unwrap().split(' ').next().unwrap();
    assert_eq!(&fetch(&format!("{direct}jobs/"), &[])[9..12], "401");

    neap.release();
    Outcome::from(client.wait_with_output().unwrap()).expect(0);
    assert!(in_a_browser(&neap, &link).contains("Completed Jobs (1)"));
    let application = neap.attempts("r1")[0]["application"].as_str().unwrap().to_string();
    // Its script fills this table from the REST API.
    let executors = link.replace("/?", &format!("/history/{application}/executors/?"));
    assert!(in_a_browser(&neap, &executors).contains("Active(1)"));
    assert_eq!(neap.json("get runs").as_array().unwrap().len(), 2, "one History Server serves both visits");
}
