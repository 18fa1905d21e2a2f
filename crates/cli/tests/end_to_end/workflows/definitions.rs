//! Applying folders, versions, and the schema for editors.

use std::fs;

use crate::examples::blocks;
use crate::harness::{Neap, Outcome, repository};
use crate::spark::python_package;

#[test]
fn a_folder_is_applied_with_a_diff_and_prunes_only_what_came_from_it() {
    let neap = Neap::new();
    neap.apply("{kind: Job, name: stranger, run: x}").expect(0);
    neap.write("flows/a.yaml", "{kind: Job, name: a, run: x, files: data}");
    neap.write("flows/data/settings.json", r#"{"no": "manifest"}"#);
    neap.write("flows/.github/ci.yml", "on: push");
    neap.write("flows/more/b.YML", "{kind: Job, name: b, run: x, schedule: '@yearly'}");
    neap.write("flows/c.yaml", "{kind: Job, name: c, workflow: b}");
    assert_eq!(
        neap.ok("apply flows/"),
        "job default/a created\njob default/c created\njob default/b created\n"
    );

    neap.write("flows/a.yaml", "{kind: Job, name: a, run: y, files: data}");
    fs::remove_file(neap.path("flows/more/b.YML")).unwrap();
    neap.call("apply flows --prune").expect(2).says("there is no job or workflow `default/b`");
    neap.write("flows/c.yaml", "kind: Job\nname: [c");
    neap.call("apply flows --prune").expect(2).says("c.yaml");
    fs::remove_file(neap.path("flows/c.yaml")).unwrap();
    let diff = "job default/a would be updated\n  run: \"x\" → \"y\"\njob default/b would be deleted\njob default/c would be deleted\n";
    assert_eq!(neap.ok("apply flows --prune --dry-run"), diff);
    assert_eq!(neap.ok("apply flows --prune"), diff.replace("would be ", ""));
    assert_eq!(
        (neap.json("get jobs").as_array().unwrap().len(), neap.json("schedule")),
        (2, serde_json::json!([]))
    );
    neap.call("apply flows/a.yaml --prune").expect(2).says("--set NAME");
}

#[test]
fn a_rollback_brings_back_a_version_with_its_files() {
    let neap = Neap::new();
    for (word, retries) in [("one", 1), ("two", 1), ("two", 3)] {
        neap.write("word", word);
        neap.apply(&format!("{{kind: Job, name: a, run: cat word, files: word, retries: {retries}}}"))
            .expect(0);
    }
    assert_eq!(
        (&*neap.ok("diff a"), &*neap.ok("diff a --from 1 --to 2")),
        ("retries: 1 → 3\n", "the file word differs\n")
    );
    neap.call("rollback a --to 9").expect(3).says("the versions 1 to 3");
    assert_eq!(
        neap.ok("rollback a --to 1"),
        "job default/a updated\n  retries: 3 → 1\n  the file word differs\n"
    );
    assert_eq!(
        (&*neap.ok("run a"), &neap.get("r1")["version"], &neap.json("versions a")[0]["version"]),
        ("one", &4.into(), &4.into())
    );
    neap.ok("rollback a");
    assert_eq!(neap.ok("run a"), "two");
}

#[test]
fn the_published_schema_takes_every_example_and_refuses_mistakes() {
    let (neap, published) = (Neap::untouched(), repository().join("docs/neap.schema.json"));
    assert!(
        neap.ok("schema") == fs::read_to_string(&published).unwrap(),
        "run `neap schema > docs/neap.schema.json`"
    );
    let files = walkdir::WalkDir::new(repository().join("examples"))
        .into_iter()
        .flatten()
        .map(|entry| entry.into_path());
    let examples = files
        .filter(|file| file.extension().is_some_and(|ending| ending == "yaml"))
        .map(|file| fs::read_to_string(file).unwrap());
    let manifests: Vec<_> = examples
        .chain(blocks("yaml"))
        .filter(|text| neap_spec::ManifestFile::parse(text.as_bytes()).problems.is_empty())
        .collect();
    assert!(manifests.len() > 12);
    let judge = |manifests: &str| {
        let script = "import json, sys, jsonschema, ruamel.yaml
validator = jsonschema.Draft7Validator(json.load(open(sys.argv[1])))
validator.check_schema(validator.schema)
yaml = ruamel.yaml.YAML(typ='safe', pure=True)
for document in filter(None, yaml.load_all(sys.argv[2])):
    for error in validator.iter_errors(json.loads(json.dumps(document, default=str))):
        print(error.json_path, error.message)";
        let mut python = neap.program("python3");
        python.env("PYTHONPATH", python_package("jsonschema", &["jsonschema==4.*", "ruamel.yaml==0.18.*"]));
        Outcome::of(python.args(["-c", script]).arg(&published).arg(manifests)).expect(0).stdout
    };
    assert_eq!(judge(&manifests.join("\n---\n")), "");
    let short = "{kind: Queue, name: a, max: 50%}\n---\n{kind: Job, name: 7, spark: {main: a.py, executors: 2}, x-anchors: 1, gpu: 1, gang: true,
        placement: {unique: node}, notify: {email: a@b.test}, locks: [db], retry_on: 75, env: {A: 1}, params: {p: }, count: 2}";
    assert_eq!(judge(short), "");
    let mistakes = judge(
        "{kind: Job, name: a, retires: 1}\n---\n{kind: Workflow, name: a, steps: {a: {when: never}}}\n---\n{kind: Queu}",
    );
    assert!(
        ["'retires'", "$.steps.a.when", "'Queu'"].iter().all(|mistake| mistakes.contains(mistake)),
        "{mistakes}"
    );
}

#[test]
fn what_could_only_hang_or_break_a_schedule_is_refused() {
    let neap = Neap::new();
    neap.apply("{kind: Job, name: child, run: 'true', locks: db}").expect(0);
    for (fields, refusal) in [
        ("schedule: '0 0 30 2 *', run: x", "never due"),
        ("schedule: '*/90 * * * *', run: x", "`every: 90m`"),
        ("schedule: 1d, wait: {workflow: a}", "would wait for itself"),
        ("workflow: child, locks: db", "would hold the lock `db`"),
        ("run: [echo, '{{ date - 1m }}']", "a month is `1mo`"),
    ] {
        neap.apply(&format!("{{kind: Job, name: a, {fields}}}")).expect(2).says(refusal);
    }
    neap.apply("{kind: Job, name: a, workflow: child}").expect(0);
    neap.call("delete job child").expect(3).says("`default/a` needs `default/child`");
    neap.apply("{kind: Job, name: a, run: 'true'}").expect(0);
    neap.ok("delete job child");
    neap.call("rollback a").says("there is no job or workflow `default/child`");
    neap.ok("run a --key once");
    neap.call("run --key once -- false").expect(3).says("this key has started");
}
