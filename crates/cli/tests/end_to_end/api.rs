//! The REST API, called by `curl`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{Neap, Outcome};

pub struct Api {
    pub url: String,
    pub token: String,
}

pub struct Answer {
    pub status: u16,
    pub next: Option<String>,
    pub text: String,
    pub body: Value,
}

impl Api {
    pub fn of(neap: &Neap) -> Self {
        Self { url: neap.json("info")["url"].as_str().unwrap().into(), token: neap.ok("token").trim().into() }
    }

    pub fn curl(&self, path: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--no-buffer",
            "--noproxy",
            "*",
            "--max-time",
            "120",
            &format!("{}{path}", self.url),
        ]);
        curl.args(Some(format!("-HAuthorization: Bearer {}", self.token)).filter(|_| !self.token.is_empty()));
        curl
    }

    pub fn call(&self, method: &str, path: &str, body: Option<Value>) -> Answer {
        let mut curl = self.curl(path);
        curl.args(["--include", "--request", method])
            .args(body.iter().flat_map(|body| ["--data".into(), body.to_string()]));
        let response = Outcome::of(&mut curl).expect(0).stdout;
        let (head, text) = response.split_once("\r\n\r\n").unwrap();
        let next = head
            .lines()
            .find_map(|line| Some(line.strip_prefix("link: <")?.strip_suffix(">; rel=\"next\"")?.into()));
        Answer {
            status: head[9..12].parse().unwrap(),
            next,
            text: text.into(),
            body: serde_json::from_str(text).unwrap_or_default(),
        }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.call("GET", path, None)
    }

    pub fn submit(&self, body: Value) -> Answer {
        self.call("POST", "/api/v1/runs", Some(body))
    }

    /// Every route that the server describes, as a method and a path.
    pub fn routes(&self) -> Vec<(String, String)> {
        let description = self.get("/api/openapi.json").body;
        let paths = description["paths"].as_object().unwrap().iter();
        paths
            .flat_map(|(path, item)| {
                item.as_object().unwrap().keys().map(|method| (method.to_uppercase(), path.clone()))
            })
            .collect()
    }

    /// Reads events, each with its id, until `is_last` says so. `then` is called once the stream is open.
    pub fn events(
        &self,
        last_id: Option<&str>,
        then: impl FnOnce(),
        is_last: impl Fn(&Value) -> bool,
    ) -> Vec<(String, Value)> {
        let header = last_id.map(|id| format!("-HLast-Event-ID: {id}"));
        let mut curl = self.curl("/api/v1/events").args(header).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(curl.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), ": connected");
        then();
        let mut events: Vec<(String, Value)> = Vec::new();
        while !events.last().is_some_and(|(_, event)| is_last(event)) {
            let id = lines.find_map(|line| line.strip_prefix("id: ").map(String::from)).unwrap();
            events.push((id, serde_json::from_str(&lines.next().unwrap()["data: ".len()..]).unwrap()));
        }
        curl.kill().and_then(|()| curl.wait()).unwrap();
        events
    }
}

pub fn job(name: &str) -> Value {
    json!({"manifest": {"kind": "Job", "name": name, "cpu": 0.5, "run": ["echo", "hello"]}})
}

#[test]
fn no_route_but_the_probe_answers_without_the_token() {
    let neap = Neap::new();
    let mut api = Api::of(&neap);
    let mut routes = api.routes();
    assert!(routes.len() >= 25);
    routes.extend(["/api/openapi.json", "/"].map(|path| ("GET".into(), path.into())));
    for token in ["", "neap_wrong"] {
        api.token = token.into();
        for (method, path) in &routes {
            assert_eq!(
                api.call(method, &path.replace(['{', '}'], ""), Some(job("x"))).status,
                401,
                "{method} {path}"
            );
        }
    }
    assert_eq!((api.get("/healthz").status, neap.json("get runs")), (200, json!([])));
}

#[test]
fn the_description_is_whole_and_its_example_runs() {
    let neap = Neap::new();
    let api = Api::of(&neap);
    let Answer { body: description, text, .. } = api.get("/api/openapi.json");
    for reference in text.split("\"$ref\":\"#").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(description.pointer(reference).is_some(), "{reference} is not described");
    }
    let run = api.submit(description["components"]["schemas"]["Submission"]["examples"][0].clone());
    assert_eq!((run.status, api.get("/api/v1/runs/r1/logs?follow=true").text.as_str()), (201, "hello\n"));
    let described = description["components"]["schemas"]["Run"]["properties"].as_object().unwrap();
    assert!(run.body.as_object().unwrap().keys().all(|field| described.contains_key(field)));
}

#[test]
fn a_key_makes_a_submission_safe_to_repeat() {
    let neap = Neap::new();
    let api = Api::of(&neap);
    let submit = |api: &Api| api.submit(json!({"manifest": job("once")["manifest"], "key": "order-7"}));
    let answers = std::thread::scope(|threads| {
        [(); 8].map(|()| threads.spawn(|| submit(&api))).map(|thread| thread.join().unwrap())
    });
    assert!(answers.iter().all(|answer| answer.body["id"] == "r1"));
    assert_eq!(answers.iter().filter(|answer| answer.status == 201).count(), 1);
    neap.ok("server stop");
    assert_eq!(submit(&Api::of(&neap)).body["id"], "r1");
}

#[test]
fn lists_are_paged_by_a_link() {
    let neap = Neap::new();
    let api = Api::of(&neap);
    (0..7).for_each(|run| assert_eq!(api.submit(job(["偶", "odd"][run % 2])).status, 201));
    neap.ok("run --count 5 -- true");
    neap.write("queues.yaml", "{kind: Queue, name: 'a b/c&d'}\n---\n{kind: Queue, name: a}");
    neap.ok("apply queues.yaml");
    let pages = |first: &str, field: &str| {
        let pages = std::iter::successors(Some(api.get(first)), |page| Some(api.get(page.next.as_ref()?)));
        Value::from_iter(pages.map(|page| {
            Value::from_iter(page.body.as_array().unwrap().iter().map(|item| item[field].clone()))
        }))
    };
    assert_eq!(pages("/api/v1/runs?limit=3&name=%E5%81%B6", "id"), json!([["r7", "r5", "r3"], ["r1"]]));
    assert_eq!(pages("/api/v1/runs/r8/attempts?limit=2", "index"), json!([[0, 1], [2, 3], [4]]));
    assert_eq!(pages("/api/v1/queues?limit=3", "name"), json!([["a", "a b", "a b/c&d"], ["default"]]));
}

#[test]
fn refusals_are_json_that_names_the_cause() {
    let neap = Neap::new();
    let api = Api::of(&neap);
    let refused =
        api.submit(json!({"manifest": {"kind": "Job", "name": "a", "run": "x", "retrys": 1, "memory": 5}}));
    let fields: Vec<_> =
        refused.body["problems"].as_array().unwrap().iter().map(|problem| &problem["field"][0]).collect();
    assert_eq!((refused.status, fields), (422, vec![&json!("memory"), &json!("retrys")]));
    let digest = "0".repeat(64);
    let upload = |path: &str| json!({"manifest": job("a")["manifest"], "files": {"f": [{"path": path, "digest": digest}]}});
    for (answer, status, cause) in [
        (api.submit(json!({"kind": "Job"})), 400, "unknown field `kind`"),
        (
            api.submit(json!({"manifest": {"kind": "Job", "name": "a", "run": "x", "files": "/etc/passwd"}})),
            422,
            "was not uploaded",
        ),
        (api.submit(upload("../../token")), 400, "not a path inside"),
        (api.submit(upload("f")), 400, "upload `f`"),
        (api.call("PUT", &format!("/api/v1/blobs/{digest}"), Some(json!(1))), 400, "not the one named"),
        (api.get("/api/v1/runs/seven"), 400, "not a run's id"),
        (api.get("/api/v1/runs?limit=0"), 400, "from 1 to 1000"),
        (api.get("/api/v1/runs/r9"), 404, "there is no run r9"),
        (api.get("/api/v2/runs"), 404, "there is no route"),
    ] {
        assert!(
            answer.status == status && answer.body["error"].as_str().unwrap().contains(cause),
            "{}: {}",
            answer.status,
            answer.text
        );
    }
}

#[test]
fn the_event_stream_tells_a_run_in_order_and_resumes() {
    let neap = Neap::new();
    let api = Api::of(&neap);
    let is_end = |event: &Value| event["run"]["state"] == "succeeded";
    let events = api.events(None, || _ = api.submit(job("a")), is_end);
    let state = |event: &Value| {
        [&event["run"], &event["attempt"], event]
            .into_iter()
            .find_map(|part| part.get("state"))
            .cloned()
            .unwrap()
    };
    let mut story: Vec<_> = events
        .iter()
        .map(|(_, event)| format!("{} {}", event["type"], state(event)).replace('"', ""))
        .collect();
    // The attempt is told again if its process lasted long enough to be reported as started.
    story.retain(|line| line != "attempt running");
    assert_eq!(
        story,
        ["run running", "step running", "attempt succeeded", "step succeeded", "run succeeded"]
    );
    assert_eq!(api.events(Some(&events[1].0), || (), is_end), events[2..]);
    assert_eq!(api.events(Some("1-1"), || (), |_| true)[0].1, json!({"type": "reset"}));
}
