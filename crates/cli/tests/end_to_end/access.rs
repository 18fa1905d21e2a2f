//! Users, tokens, roles and the audit trail.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::api::{Api, job};
use crate::harness::{Neap, Outcome, gate, until};
use crate::tenant::as_root;

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// What a tenant must get from a route that is aimed at another's things, with its query and body.
fn expectation(route: &str, digest: &str) -> (u16, Option<Value>) {
    let theirs = json!({"kind": "Job", "name": "x", "queue": "hidden", "run": "true"});
    match route {
        "GET runs" | "GET queues" | "GET jobs" | "GET workflows" | "GET secrets" | "GET tokens"
        | "GET audit" | "GET me" | "GET pools" | "GET info" | "GET runtimes" | "GET clusters" => (200, None),
        "GET schedules" | "GET services" | "GET targets" => (200, None),
        "GET services/{path}" | "DELETE services/{path}" | "GET links/{path}" | "DELETE trees/{path}" => {
            (404, None)
        }
        "POST scale" | "POST restart" | "POST promote" => {
            (404, Some(json!({"name": "hidden/hidden-service"})))
        }
        "POST exec" => (400, Some(json!({"name": "hidden/hidden-service", "command": ["true"]}))),
        "POST gateway/routes" | "POST gateway/visitors" => (403, None),
        "GET schedules/{path}" | "GET versions/{path}" | "GET diff/{path}" => (404, None),
        "POST schedules/{path}" => (404, Some(json!({"paused": true}))),
        "POST runs/{id}/retry" | "POST runs/{id}/approve" => (404, Some(json!({}))),
        "POST runs/{id}/mark" => (404, Some(json!({"step": "a", "mark": "done"}))),
        "POST rollback" => (404, Some(json!({"name": "hidden/hidden-job"}))),
        "POST backfills" | "POST backfills/cancel" => {
            (404, Some(json!({"name": "hidden/hidden-job", "from": "2027-01-01", "to": "2027-01-01"})))
        }
        "POST blobs/missing" => (200, Some(json!([digest]))),
        "PUT blobs/{digest}" => (400, Some(json!("other content"))),
        "POST runs" | "POST runs/preview" => (403, Some(json!({"manifest": theirs}))),
        "POST apply" => (403, Some(json!({"documents": [{"manifest": theirs}]}))),
        "GET runs/{id}"
        | "DELETE runs/{id}"
        | "POST runs/{id}/cancel"
        | "GET runs/{id}/attempts"
        | "GET runs/{id}/why"
        | "GET runs/{id}/watch"
        | "GET runs/{id}/logs"
        | "GET queues/{path}"
        | "GET pools/{name}"
        | "GET runs/{id}/ui"
        | "GET runtimes/{name}"
        | "GET clusters/{name}"
        | "GET jobs/{path}"
        | "DELETE jobs/{path}"
        | "GET workflows/{path}"
        | "DELETE workflows/{path}"
        | "DELETE tokens/{id}" => (404, None),
        "PUT secrets/{path}" => (403, Some(json!("value"))),
        "POST tokens" => (403, Some(json!({"user": "hidden"}))),
        "POST users" | "PUT users/{name}" => (403, Some(json!({"name": "hidden", "admin": true}))),
        "DELETE queues/{path}"
        | "DELETE secrets/{path}"
        | "GET users"
        | "DELETE users/{name}"
        | "GET nodes"
        | "GET nodes/{name}"
        | "POST nodes/{name}/cordon"
        | "DELETE pools/{name}"
        | "DELETE runtimes/{name}"
        | "DELETE clusters/{name}"
        | "GET trace"
        | "POST doctor"
        | "POST server/stop" => (403, None),
        _ => panic!("say here what `{route}` answers to another tenant"),
    }
}

#[test]
fn every_route_refuses_strangers_and_treats_another_tenants_things_as_missing() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let (hidden, other) = (neap.tenant("hidden", "nobody", ""), neap.tenant("other", "daemon", ""));
        hidden.call_with_input("secret set hidden-secret", "value").expect(0);
        hidden.write("hidden.txt", "hidden text");
        hidden.apply("{kind: Job, name: hidden-job, schedule: {every: 1d, end: 2027-01-01}, run: cat hidden.txt, files: hidden.txt}\n---\n{kind: Workflow, name: hidden-flow, steps: {a: {run: 'true'}}}").expect(0);
        assert_eq!(hidden.ok("run hidden-job"), "hidden text");
        hidden.apply("{kind: Service, name: hidden-service, instances: 0, run: x, ports: [http]}").expect(0);
        let token = hidden.json("token list")[0]["id"].as_str().unwrap().to_string();
        let digest = neap_blobs::digest_of("hidden text").to_string();
        let state = || {
            [
                "get runs",
                "get queues",
                "get jobs",
                "get workflows",
                "get services",
                "secret list",
                "user list",
                "token list",
            ]
            .map(|list| neap.json(list))
        };
        let before = state();

        let (api, mut stranger) = (Api::of(&other), Api::of(&other));
        stranger.token.clear();
        for (method, template) in api.routes() {
            let route = format!("{method} {}", template.strip_prefix("/api/v1/").unwrap());
            let (real, unreal) = match template.split('/').nth(3).unwrap() {
                "runs" => ("r1", "r9".to_string()),
                "jobs" | "schedules" | "versions" | "diff" | "rollback" | "backfills" => {
                    ("hidden/hidden-job", "unreal/unreal-job".into())
                }
                "workflows" => ("hidden/hidden-flow", "unreal/unreal-flow".into()),
                "services" | "links" | "scale" | "restart" | "promote" | "exec" => {
                    ("hidden/hidden-service", "unreal/unreal-service".into())
                }
                "secrets" => ("hidden/hidden-secret", "unreal/unreal-secret".into()),
                "tokens" => (token.as_str(), "0".repeat(12)),
                "blobs" => (digest.as_str(), "0".repeat(64)),
                _ => ("hidden", "unreal".into()),
            };
            let aimed = |at: &str| {
                template
                    .split('/')
                    .map(|part| if part.starts_with('{') { at } else { part })
                    .collect::<Vec<_>>()
                    .join("/")
            };
            assert_eq!(stranger.call(&method, &aimed(real), None).status, 401, "{route}");
            if route == "GET events" {
                continue;
            }
            let (status, body) = expectation(&route, &digest);
            let answer = api.call(&method, &aimed(real), body.clone());
            assert_eq!(answer.status, status, "{route}: {}", answer.text);
            if status == 200 && body.is_none() {
                assert!(!answer.text.contains("hidden"), "{route}: {}", answer.text);
                continue;
            }
            // The answer is, word for word, that for a thing which does not exist.
            let swap = |text: &str| text.replace(real, &unreal).replace("hidden", "unreal");
            let body = body.map(|body| swap(&body.to_string()).parse().unwrap());
            assert_eq!(api.call(&method, &aimed(&unreal), body).text, swap(&answer.text), "{route}");
        }
        assert_eq!(state(), before);

        let is_own_end =
            |event: &Value| event["run"]["queue"] == "other" && event["run"]["state"] == "succeeded";
        let both_work = || {
            for command in ["run hidden-job", "delete run r1", "delete workflow hidden-flow"] {
                hidden.ok(command);
            }
            other.apply("{kind: Queue, name: other/a}").expect(0);
            other.ok("run -- true");
        };
        let events: Vec<_> =
            api.events(None, both_work, is_own_end).into_iter().map(|(_, event)| event.to_string()).collect();
        assert!(
            events[0].contains("other/a") && events[1..].iter().all(|event| event.contains("\"r3\"")),
            "{events:?}"
        );
        let deletion = Api::of(&hidden).events(None, || _ = hidden.ok("delete run r2"), |_| true);
        assert_eq!(deletion[0].1["name"], "r2");
    });
}

#[test]
fn hints_keys_and_digests_give_nothing_of_another_tenant() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let (hidden, other) = (neap.tenant("hidden", "nobody", ""), neap.tenant("other", "daemon", ""));
        hidden.write("data", "hidden text");
        hidden.apply("{kind: Job, name: payroll, run: 'true', files: data}").expect(0);
        hidden.call_with_input("secret set payroll", "value").expect(0);
        for refused in [
            other.call("run payrol"),
            other.call("run payroll"),
            other.call("get queues hiden"),
            other.call("run --queue other/typo -- true"),
            other.apply("{kind: Job, name: a, queue: other/typo, run: 'true'}"),
            other.run("{kind: Job, name: a, run: 'true', env: {A: {secret: payrol}}}"),
        ] {
            let names_theirs = refused.stderr.contains("hidden") || refused.stderr.contains("mean `payroll`");
            assert!(refused.code >= 2 && !names_theirs, "{refused:?}");
        }

        let keyed = json!({"manifest": job("a")["manifest"], "key": "same"});
        let runs =
            [&hidden, &other, &other].map(|user| Api::of(user).submit(keyed.clone()).body["id"].clone());
        assert_eq!(runs, ["r1", "r2", "r2"]);

        let api = Api::of(&other);
        let files = json!({"data": [{"path": "data", "digest": neap_blobs::digest_of("hidden text")}]});
        let by_digest = api.submit(json!({"manifest": {"kind": "Job", "name": "a", "run": "cat data", "files": "data"}, "files": files}));
        assert!(by_digest.status == 400 && by_digest.text.contains("upload `data`"), "{}", by_digest.text);
        other.write("data", "hidden text");
        assert_eq!(
            other.run("{kind: Job, name: a, run: cat data, files: data}").expect(0).stdout,
            "hidden text"
        );
        let with_caller = api.submit(json!({"manifest": job("a")["manifest"], "caller": {"directory": "/"}}));
        assert_eq!(with_caller.status, 403);
    });
}

#[test]
fn roles_are_inherited_and_an_admin_cannot_raise_their_own_share() {
    let neap = Neap::new();
    let queue = |fields: &str| format!("{{kind: Queue, name: retail, {fields}}}");
    neap.apply(&queue("max: {cpu: 1}, access: {admins: 'group:leads'}")).expect(0);
    let (ann, vic) = (neap.user("ann --group leads"), neap.user("vic"));
    vic.call("get queues retail").expect(3).says("there is no queue");

    ann.apply(&queue("max: {cpu: 1}, access: {admins: 'group:leads', viewers: vic}")).expect(0);
    ann.apply("{kind: Queue, name: retail/etl/night, weight: 9}").expect(0);
    let raised = queue("max: {cpu: 4}, access: {admins: 'group:leads', viewers: vic}");
    ann.apply(&raised).expect(3).says("must be a server admin");
    ann.run(&format!("{raised}\n---\n{{kind: Job, name: a, run: 'true'}}"))
        .expect(3)
        .says("must be a server admin");
    ann.apply("{kind: Queue, name: retail/etl, run_as: daemon}").expect(3).says("`run_as` and `tenant`");
    ann.call("run -- true").expect(3).says("it has no Unix account");
    assert_eq!(neap.json("get queues retail")["max"], json!({"cpu": "1"}));

    let run =
        neap.submit(&format!("kind: Job\nname: a\nqueue: retail/etl\nrun: echo seen; {}", gate("never")));
    assert_eq!(column(&vic.json("get queues"), "name"), json!(["retail", "retail/etl", "retail/etl/night"]));
    until(|| vic.ok(&format!("logs {run}")) == "seen\n");
    for command in
        [&format!("cancel {run}"), "run --queue retail -- true", "delete queue retail/etl/night", "audit"]
    {
        vic.call(command).expect(3).says("needs the role");
    }
    ann.ok(&format!("cancel {run}"));
    ann.ok("delete queue retail/etl/night");
    assert_eq!(ann.json("whoami")["roles"], json!({"retail": "admin"}));
    neap.ok("user set ann");
    assert_eq!(ann.json("get runs"), json!([]));
    neap.call("user add ann").expect(3).says("already");
    neap.call("user add owner").expect(2).says("cannot be named");
}

#[test]
fn rules_choose_the_queue_and_make_personal_ones() {
    as_root(|| {
        let neap = Neap::for_tenants(
            "queue_rules: [{for: 'group:etl', queue: people/etl}, {for: '*', queue: people/%user}]",
        );
        neap.apply("{kind: Queue, name: people, run_as: nobody}\n---\n{kind: Queue, name: people/etl, access: {submitters: 'group:etl'}}").expect(0);
        let (ann, bob) = (neap.user("ann --group etl"), neap.user("bob"));
        let queues = [&ann, &bob, &bob, &neap].map(|user| user.ok("run -- printenv NEAP_QUEUE"));
        assert_eq!(queues, ["people/etl\n", "people/bob\n", "people/bob\n", "default\n"]);
        ann.call("run --queue people/bob -- true").expect(3).says("needs the role submitter");
    });
}

/// Once its first line has come.
fn open_stream(api: &Api, path: &str) -> Child {
    let mut curl = api.curl(path).stdout(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(curl.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(!first.contains("error"), "{first}");
    curl
}

#[test]
fn a_token_ends_with_its_streams_when_it_is_revoked_or_expires_and_so_does_a_role() {
    let neap = Neap::new();
    neap.apply("{kind: Queue, name: default, access: {viewers: 'group:readers'}}").expect(0);
    neap.ok("user add ann --group readers");
    neap.submit(&format!("kind: Job\nname: a\nrun: echo first; {}", gate("never")));
    let with_token = |options: &str| {
        let made = neap.json(&format!("token create ann {options}"));
        (Api { token: made["token"].as_str().unwrap().into(), ..Api::of(&neap) }, made["id"].clone())
    };
    let ends_streams = |api: &Api, end: &dyn Fn()| {
        let paths = ["events", "runs/r1/watch?follow=true", "runs/r1/logs?follow=true"];
        let streams = paths.map(|path| open_stream(api, &format!("/api/v1/{path}")));
        end();
        const TIMED_OUT: i32 = 28;
        streams
            .into_iter()
            .for_each(|curl| assert_ne!(Outcome::from(curl.wait_with_output().unwrap()).code, TIMED_OUT));
        api.get("/api/v1/runs/r1")
    };

    let (api, id) = with_token("--label laptop");
    assert!(neap.stored_copies(&api.token).is_empty() && !neap.ok("-o json token list").contains(&api.token));
    assert_eq!(ends_streams(&api, &|| _ = neap.ok(&format!("token revoke {id}"))).status, 401);
    let expired = ends_streams(&with_token("--expires 8s").0, &|| ());
    assert!(expired.status == 401 && expired.text.contains("expired"), "{}", expired.text);
    let (kept, _) = with_token("");
    assert_eq!(ends_streams(&kept, &|| _ = neap.ok("user set ann")).status, 404);

    neap.ok("server stop");
    let again = |api: &Api| Api { token: api.token.clone(), ..Api::of(&neap) }.get("/api/v1/me").status;
    assert_eq!((again(&api), again(&kept)), (401, 200));
    neap.ok("user delete ann");
    neap.ok("user add ann");
    assert_eq!(again(&kept), 401);
}

#[test]
fn a_login_is_private_and_its_token_goes_to_no_other_server() {
    let neap = Neap::new();
    let ann = neap.user("ann");
    assert_eq!(ann.path("home/login.json").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(ann.json("whoami")["user"]["name"], "ann");
    let elsewhere = Neap::new();
    Outcome::of(ann.command("whoami").env("NEAP_URL", Api::of(&elsewhere).url))
        .expect(3)
        .says("NEAP_TOKEN must be");
    ann.call_with_input(&format!("login {}", Api::of(&elsewhere).url), "neap_wrong")
        .expect(3)
        .says("not valid");
    ann.call("login http://neap.invalid").expect(2).says("in the clear");
    assert_eq!(ann.json("whoami")["user"]["name"], "ann");
    ann.ok("logout");
    assert_eq!(ann.json("whoami")["user"]["name"], "owner");
}

#[test]
fn the_audit_trail_shows_a_subtree_to_its_admins_and_refusals_cannot_flood_it() {
    let neap = Neap::new();
    neap.apply(
        "{kind: Queue, name: a, access: {admins: ann}}\n---\n{kind: Queue, name: b, access: {admins: bob}}",
    )
    .expect(0);
    let (ann, bob) = (neap.user("ann"), neap.user("bob"));
    ann.apply("{kind: Queue, name: a/x, weight: 2}").expect(0);
    ann.call_with_input("secret set db", "value").expect(0);
    neap.ok("run --queue a/x -- true");
    neap.ok("run --queue b -- true");
    ann.ok("delete run r1");
    bob.call("delete queue a/x").expect(3);
    let story = |user: &Neap, options: &str| -> Vec<String> {
        let line = |entry: &Value| {
            format!("{} {} {} {}", entry["user"], entry["action"], entry["target"], entry["allowed"])
        };
        user.json(&format!("audit {options}"))
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .map(|entry| line(entry).replace('"', ""))
            .collect()
    };
    until(|| story(&ann, "--user bob").len() == 1);
    let expected = [
        "owner create queue a true",
        "ann create queue a/x true",
        "ann set secret a/db true",
        "owner submit r1 true",
        "ann delete run r1 true",
        "bob DELETE /api/v1/queues/a/x false",
    ];
    assert_eq!(story(&ann, ""), expected);
    assert_eq!(story(&bob, ""), ["owner create queue b true", "owner submit r2 true"]);
    assert!(story(&neap, "").contains(&"owner add user ann true".to_string()));
    let api = Api::of(&ann);
    let last_page = api.get(&api.get("/api/v1/audit?limit=4").next.unwrap());
    assert_eq!((column(&last_page.body, "target"), last_page.next), (json!(["a/x", "a"]), None));
    assert!(last_page.body[0]["detail"].as_str().unwrap().starts_with("weight: "));

    let stranger = Api { token: String::new(), ..api };
    Outcome::of(&mut stranger.curl(&format!("/{}[1-500]", "long".repeat(1000)))).expect(0);
    let noted = || {
        story(&neap, "-n 1000").into_iter().filter(|line| line.starts_with("null GET")).collect::<Vec<_>>()
    };
    until(|| noted().len() >= 60);
    assert!(noted().len() <= 120 && noted()[0].len() < 600);
}
