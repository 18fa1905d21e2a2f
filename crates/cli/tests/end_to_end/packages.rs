//! `files` from archives, HTTP and S3.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::harness::{Neap, Outcome};
use crate::spark::servers::S3;
use crate::tenant::as_root;

fn sh(neap: &Neap, script: &str) -> String {
    Outcome::of(neap.program("sh").args(["-ec", script])).expect(0).stdout.trim().into()
}

/// `tool.tar.gz`, `tool.tar` and `tool.zip`, each with the program `bin/tool` and `word`; the tars also have links.
pub fn make_archives(neap: &Neap) {
    neap.write("source/bin/tool", "#!/bin/sh\necho tool ran\n");
    neap.write("source/word", "packed\n");
    sh(
        neap,
        "cd source; chmod 4755 bin/tool; python3 -m zipfile -c ../tool.zip bin word
        ln -s word link; ln word twin; tar czf ../tool.tar.gz .; tar cf ../tool.tar *",
    );
}

fn job(script: &str, files: Value) -> String {
    json!({"kind": "Job", "name": "a", "run": script, "files": files}).to_string()
}

/// Python's, for the test's directory.
struct Web {
    process: Child,
    url: String,
}

impl Web {
    fn start(neap: &Neap) -> Self {
        let mut python = neap.program("python3");
        python.args(["-um", "http.server", "--bind", "127.0.0.1", "0"]).stdout(Stdio::piped());
        let mut process = python.stderr(File::create(neap.path("web.log")).unwrap()).spawn().unwrap();
        let line = BufReader::new(process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { url: line.split(['(', ')']).nth(1).unwrap().trim_end_matches('/').into(), process }
    }
}

impl Drop for Web {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn call(neap: &Neap, verb: &str, manifest: &str, variables: &[(&str, &str)]) -> Outcome {
    neap.write("manifest.yaml", manifest);
    let mut command = neap.command(&format!("{verb} manifest.yaml"));
    std::env::vars()
        .filter(|(name, _)| name.starts_with("AWS_"))
        .for_each(|(name, _)| _ = command.env_remove(name));
    Outcome::of(command.envs([("NO_PROXY", "*"), ("no_proxy", "*")]).envs(variables.iter().copied()))
}

#[test]
fn archives_are_unpacked_where_they_are_told_and_each_task_has_its_own_copy() {
    let neap = Neap::new();
    make_archives(&neap);
    sh(&neap, "mkdir lib; cp tool.zip lib/; cp tool.zip a.whl; cp tool.tar nameless");
    let files = json!([
        "tool.tar.gz",
        {"from": "tool.zip", "to": "zip/deep"},
        {"from": "nameless", "to": "tar", "unpack": true},
        {"from": "tool.tar", "unpack": false},
        "a.whl",
        "lib",
    ]);
    let script = "bin/tool; zip/deep/bin/tool; cat link twin tar/link; stat -c %a bin/tool; echo * lib/*; echo spoilt > word";
    for _ in 0..2 {
        assert_eq!(
            neap.run(&job(script, files.clone())).expect(0).stdout,
            "tool ran\ntool ran\npacked\npacked\npacked\n755\na.whl bin lib link tar tool.tar twin word zip lib/tool.zip\n"
        );
    }
    assert_eq!(sh(&neap, "ls -d home/packages/*/tree | wc -l"), "3");

    neap.write("word", "another\n");
    neap.run(&job("true", json!(["word", "tool.zip"])))
        .expect(1)
        .says("\"word\": an earlier step has an output there, or");
    neap.write("broken.zip", "<html>");
    neap.run(&job("true", json!("broken.zip"))).expect(1).says("cannot unpack `broken.zip`: it is not a zip");
}

#[test]
fn nothing_outside_a_tasks_directory_is_written_or_read() {
    as_root(|| {
        let neap = Neap::for_tenants("");
        let tenant = neap.tenant("retail", "nobody", "");
        let token = neap.read("home/token");
        for user in [&neap, &tenant] {
            let outside = user.path("outside");
            user.write("file", "x");
            sh(
                user,
                &format!(
                    "mkdir -m 777 outside; ln -s {0} door; ln -s {1}/token key
                    tar cPf dots.tar --transform s,^,../../../, file; tar cPf absolute.tar --transform s,^,{0}/, file
                    tar cf door.tar door key; tar cf inside.tar --transform s,^,door/, file
                    cp door.tar through.tar; tar Af through.tar inside.tar
                    python3 -c 'import zipfile; zipfile.ZipFile(\"dots.zip\", \"w\").writestr(\"..\\\\\\\\file\", \"x\")'",
                    outside.display(),
                    neap.home.display()
                ),
            );
            for (files, reason) in [
                (json!("dots.tar"), "leads out of the archive"),
                (json!("dots.zip"), "leads out of the archive"),
                (json!("absolute.tar"), "leads out of the archive"),
                (json!("through.tar"), "behind a link"),
                (json!(["door.tar", "inside.tar"]), "has another file"),
                (json!(["door.tar", {"from": "file", "to": "door/file"}]), "not a directory"),
                (json!(["door.tar", {"from": "inside.tar", "to": "door"}]), "not a directory"),
            ] {
                user.run(&job("true", files)).expect(1).says(reason);
            }
            assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);

            let script = "test -L key && cp -P key $NEAP_LOG_DIR/ && ln -s $(dirname $(readlink key)) $NEAP_LOG_DIR/home
                echo own > $NEAP_LOG_DIR/own.log";
            let run = user.submit(&job(script, json!("door.tar")));
            user.ok(&format!("wait {run}"));
            let log = user.ok(&format!("logs {run}"));
            assert!(log == "==> own.log <==\nown\n" && !token.is_empty(), "{log}");
        }
        make_archives(&tenant);
        let owners =
            tenant.run(&job("bin/tool; stat -c %U bin bin/tool link", json!("tool.tar"))).expect(0).stdout;
        assert_eq!(owners, "tool ran\nnobody\nnobody\nnobody\n");
    });
}

#[test]
fn urls_are_fetched_by_the_command_and_not_again_if_their_checksum_is_known() {
    let neap = Neap::new();
    make_archives(&neap);
    let web = Web::start(&neap);
    let (archive, sha256) =
        (format!("{}/tool.tar.gz", web.url), sh(&neap, "sha256sum tool.tar.gz | cut -c-64"));
    let requests = || neap.read("web.log").matches("GET /tool.tar.gz").count();
    let pinned = job("bin/tool", json!([{"from": archive, "sha256": sha256}]));
    call(&neap, "check", &pinned, &[]).expect(0);
    assert_eq!(requests(), 0);
    for _ in 0..2 {
        assert_eq!(call(&neap, "run", &pinned, &[]).expect(0).stdout, "tool ran\n");
        assert_eq!(requests(), 1);
    }

    let wrong = "0".repeat(64);
    for from in [&archive, "tool.tar.gz"] {
        let mismatch = job("true", json!(format!("{from}#sha256={wrong}")));
        call(&neap, "run", &mismatch, &[]).expect(2).says(&format!("tool.tar.gz is {sha256}, not {wrong}"));
    }
    let missing = call(&neap, "run", &job("true", json!(format!("{}/gone?key=hidden", web.url))), &[]);
    assert!(!missing.expect(2).says("/gone: its server answered 404").stderr.contains("hidden"));

    // The server redirects a folder's name to its index.
    neap.write("page/index.html", "redirected\n");
    let files = json!([{"from": format!("{}/source/bin/tool", web.url), "executable": true}, format!("{}/page", web.url)]);
    call(&neap, "apply", &job("./tool; cat page", files), &[]).expect(0);
    drop(web);
    assert_eq!(neap.ok("run a"), "tool ran\nredirected\n");
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn packages_and_folders_come_from_s3_with_the_users_keys() {
    let (neap, s3) = (Neap::new(), S3::start_at(&S3::install(), "127.0.0.1"));
    make_archives(&neap);
    for (file, key) in [("tool.zip", "tool.zip"), ("source/word", "raw/a%20b"), ("source/word", "raw/2027/c")]
    {
        let sign = format!("--aws-sigv4 aws:amz:us-east-1:s3 -u {}:{}", S3::KEY, S3::SECRET);
        let payload = "-Hx-amz-content-sha256:UNSIGNED-PAYLOAD";
        sh(&neap, &format!("curl -sf --noproxy '*' {sign} {payload} -T {file} {}/lake/{key}", s3.endpoint));
    }
    let variables = [
        ("AWS_ENDPOINT_URL", &*s3.endpoint),
        ("AWS_ACCESS_KEY_ID", S3::KEY),
        ("AWS_SECRET_ACCESS_KEY", S3::SECRET),
    ];
    let both = job("bin/tool; cat 'raw/a b' raw/2027/c", json!(["s3://lake/tool.zip", "s3://lake/raw/"]));
    assert_eq!(call(&neap, "run", &both, &variables).expect(0).stdout, "tool ran\npacked\npacked\n");
    call(&neap, "run", &both, &variables[..1]).expect(2).says("403").says("set AWS_ACCESS_KEY_ID");
    call(&neap, "run", &job("true", json!("s3://lake/gone")), &variables).expect(2).says("404");
    call(&neap, "run", &job("true", json!("s3://lake/gone/")), &variables)
        .expect(2)
        .says("nothing in this folder");
}
