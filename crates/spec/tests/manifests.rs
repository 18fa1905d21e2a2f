//! Text in; manifests, or problems with their places, out.

use std::fmt::Write;

use neap_spec::{Command, Manifest, ManifestFile, limits};

#[track_caller]
fn read(text: impl AsRef<[u8]>) -> Vec<Manifest> {
    let file = ManifestFile::parse(text.as_ref());
    assert_eq!(file.problems, []);
    file.manifests.into_iter().map(|(_, manifest)| manifest).collect()
}

fn problems(text: impl AsRef<[u8]>) -> Vec<String> {
    let file = ManifestFile::parse(text.as_ref());
    let mut found: Vec<_> = file.problems.iter().map(|problem| (file.position(problem), problem)).collect();
    found.sort_by_key(|(position, _)| *position);
    let line = |((line, column), problem): &(_, &neap_spec::Problem)| {
        format!("{line}:{column} {} | {}", problem.message, problem.hint.as_deref().unwrap_or("no hint"))
    };
    found.iter().map(line).collect()
}

const CLEAN: &str = "\
kind: Workflow
name: 日次集計
params: {region: north}
steps:
  抽出:
    run: |
      echo one
      echo two
    cpu: 0.5
  café:
    after: [抽出]
    run: [echo, '{{ region }}']
    cpu: 0.5
";

#[test]
fn every_problem_is_reported_at_once_in_its_place() {
    let text = "\
kind: Workflow
name: nightly
params: {region: north}
steps:
  extract:
    run: echo {{ region }}
    retires: 2
    memory: 512
  load:
    after: [extrct, report]
    run: [echo, '{{ regoin }}']
    timeout: 10
  report:
    needs: [extract]
    after: load
    sql: SELECT 1
---
kind: Queue
name: retail
max: {cpu: lots}
";
    assert_eq!(
        problems(text),
        [
            "6:10 templates never fill shell text, where a value could run as a command | read it as \"$NEAP_PARAM_REGION\", or give `run` a list of arguments",
            "7:5 unknown field `retires` | did you mean `retries`?",
            "8:13 `512` has no unit | say which, as in `512Mi` or `512Gi`",
            "10:13 there is no step `extrct` | did you mean `extract`?",
            "10:21 these steps form a cycle: load → report → load | each waits for the next; remove one of them from `after`",
            "11:17 unknown name `regoin` in a template | did you mean `region`?",
            "12:14 `10` is not a duration | write it as `90s`, `5m` or `2h 30m`, up to 100 years",
            "14:5 unknown field `needs` | did you mean `after`?",
            "16:5 `sql` is not supported by this version of Neap | remove it",
            "20:12 `lots` is not an amount of CPU | write it as `2`, `0.5` or `500m`",
        ]
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = read(CLEAN);
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(utf16), clean);
    for text in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!("---\n# nothing\n---\n{CLEAN}---\n...\n"),
        CLEAN.replace("café", "cafe\u{301}"),
        CLEAN.replace("[抽出]", "抽出").replace("0.5", "'500m'").replace("Workflow", "workflow"),
        format!("x-small: &small {{cpu: 0.5}}\n{}", CLEAN.replace("cpu: 0.5", "<<: *small")),
        serde_json::to_string_pretty(&clean[0]).unwrap().replace("  ", "\t"),
    ] {
        assert_eq!(read(&text), clean, "{text}");
    }
    assert_eq!(Manifest::from_json(&serde_json::to_value(&clean[0]).unwrap()).as_ref(), Ok(&clean[0]));
}

#[test]
fn scalars_stay_as_they_were_typed() {
    let [Manifest::Job(job)] =
        &read("{kind: Job, name: 007, run: [echo, no, 010, 1.10, ~], env: {A: 1e3, B: }}")[..]
    else {
        panic!()
    };
    assert_eq!(job.name.as_str(), "007");
    assert_eq!(
        job.task.run,
        Some(Command::Arguments(["echo", "no", "010", "1.10", "~"].map(String::from).into()))
    );
    assert_eq!(job.task.env.values().filter_map(|value| value.text()).collect::<Vec<_>>(), ["1e3", ""]);
}

#[test]
fn mistakes_are_named() {
    for (body, expected) in [
        ("run: a\nrun: b", "4:1 `run` is given twice"),
        ("run: [echo, {{ x }}]", "3:14 a key must be text"),
        ("run: echo a: b", "3:12 not valid YAML"),
        ("run: !sh x", "3:10 the tag `!sh`"),
        ("cpu: 1", "1:1 there is nothing to run"),
        ("run: x\nspark: {main: a.py}", "4:1 a task has `run` or `spark`, not both"),
        ("run: [bash, -euo, pipefail, -c, 'echo {{index}}']", "3:33 templates never fill shell text"),
        ("run: [echo, '{{ index']", "3:13 a template is not closed"),
        ("run: x\ncount: 0", "4:8 expected a whole number in range"),
        ("run: x\ncpu: 0", "4:6 `cpu` is out of range"),
        ("run: x\noutputs: [../up]", "4:11 `../up` is not a path inside"),
        ("run: x\nfiles: [a.py, ../lib/a.py]", "4:15 `a.py` and `../lib/a.py` would have one name"),
        ("run: x\nparams: {a-b: 1, a_b: 2}", "4:23 `a-b` and `a_b` would both be $NEAP_PARAM_A_B"),
        ("run: x\nschedule: 1h\nparams: {p: }", "5:10 a scheduled run would have no `p`"),
        ("run: [x, '{{ item }}']", "3:10 unknown name `item`"),
        ("run: echo {{ date - 1d }}", "3:6 templates never fill shell text"),
        ("run: x\neach: [a]\ncount: 2", "5:8 a task cannot have both `each` and `count`"),
        ("approve: ok?\ncpu: 1", "4:6 this `approve` has no process"),
        ("wait: {file: ready}", "3:14 this does not begin with `/`"),
        ("run: x\nretry_on: 75", "4:11 `retry_on` only says which"),
        ("run: x\nnotify: {slack: general}", "4:1 this is not a URL"),
        ("run: x\nqueue: \"a\\e[2J\"", "4:8 `a\\u{1b}[2J` is not a queue's path"),
        ("spark: {main: a.py, conf: {shuffle: 1}}", "3:28 `shuffle` is not a Spark setting"),
        ("spark: {main: a.scala}", "3:15 `a.scala` is neither Python, R nor a jar"),
    ] {
        let found = problems(format!("kind: Job\nname: a\n{body}\n"));
        assert!(
            found.len() == 1 && found[0].starts_with(expected) && !found[0].ends_with("no hint"),
            "{body}: {found:?}"
        );
    }
    assert!(problems(b"kind: Job\nname: caf\xe9\n")[0].starts_with("2:10 this is not UTF-8"));
    assert!(
        problems("kind: Job\nname:\u{a0}a\nrun: x")
            .iter()
            .any(|found| found.contains("2:6 this is a no-break"))
    );
    assert!(problems("# empty\n")[0].contains("holds no manifest"));
}

#[test]
fn mistakes_in_runtimes_clusters_and_spark_are_named() {
    let runtime = [
        ("version: latest", "3:10 `latest` is not a Spark version"),
        ("version: 4.1\nhome: /opt/spark", "3:10 a runtime has `version` or `home`, not both"),
        ("home: spark", "3:7 expected an absolute path"),
        ("jars: [a.jar, lib]", "3:15 `lib` is not a jar"),
        ("packages: ['g:a']", "3:12 `g:a` is not a Maven package"),
        ("packages: ['g::a:1']", "3:12 `g::a:1` is not a Maven package"),
        ("packages: ['g:a: 1']", "3:12 `g:a: 1` is not a Maven package"),
        ("python: [--pre]", "3:10 `--pre` is not a requirement"),
        ("lockd: {spark.a: 1}", "3:1 unknown field `lockd` | did you mean `locked`?"),
        ("locked: {spark.master: yarn}", "3:10 `spark.master` is set by Neap"),
        ("locked: {spark.yarn.keytab: a}", "3:10 `spark.yarn.keytab` is an old name"),
        ("juicefs: {version: 1.3.0}", "3:1 `meta` is missing"),
        ("celeborn: {masters: [], version: 0.6.1}", "3:12 Celeborn needs a master"),
    ];
    let cluster = [
        ("master: yarn", "1:1 `hadoop_conf` is missing"),
        ("master: local", "3:9 this is no outside cluster"),
        ("master: spark://m", "3:9 `spark://m` is not a master"),
        ("master: spark://a:1,spark://b:1", "3:9 `spark://a:1,spark://b:1` is not a master"),
        ("master: spark://m:1\nyarn_queue: a", "4:13 `yarn_queue` is for YARN"),
        ("master: spark://m:1\nmode: clutser", "4:7 unknown mode `clutser`"),
        ("master: spark://m:1\nmax: {memory: 64}", "4:15 `64` has no unit"),
    ];
    let job = [
        ("spark: {main: a.py, cluster: a, master: yarn}", "3:41 a cluster has its own master"),
        ("spark: {main: a.py, master: 'mesos://m'}", "3:29 `mesos://m` is not a master"),
        ("spark: {main: a.py, class: A}", "3:28 a Python program has no `class`"),
        ("spark: {main: a.py, files: ['a,b']}", "3:29 Spark cannot take the file `a,b`"),
        ("spark: {main: a.py, runtime: a/b}", "3:30 `a/b` is not a valid name"),
        (
            "spark: {main: a.py, conf: {spark.submit.deployMode: client}}",
            "3:28 `spark.submit.deployMode` is set",
        ),
    ];
    for (kind, cases) in [("Runtime", &runtime[..]), ("Cluster", &cluster), ("Job", &job)] {
        for (body, expected) in cases {
            let found = problems(format!("kind: {kind}\nname: a\n{body}\n"));
            assert!(
                found.len() == 1 && found[0].starts_with(expected) && !found[0].ends_with("no hint"),
                "{body}: {found:?}"
            );
        }
    }
}

#[test]
fn other_braces_may_stay_in_a_script() {
    assert_eq!(
        read("kind: Job\nname: a\nrun: docker ps --format '{{.ID}} {{ .Names }}' | awk '{{print}}'").len(),
        1
    );
}

fn chain(steps: usize, first_is_after: &str) -> String {
    let mut text =
        format!("kind: Workflow\nname: long\nsteps:\n  s0: {{run: x, after: [{first_is_after}]}}\n");
    (1..steps).for_each(|step| writeln!(text, "  s{step}: {{run: x, after: s{}}}", step - 1).unwrap());
    text
}

#[test]
fn ten_thousand_steps_are_read_and_a_cycle_through_them_is_found() {
    assert_eq!(read(chain(10_000, ""))[0].tasks().len(), 10_000);
    let [cycle] = &problems(chain(10_000, "s9999"))[..] else { panic!() };
    assert!(cycle.contains("cycle: s0 → s9999 → s9998") && cycle.contains("… → s0"), "{cycle}");
}

#[test]
fn input_beyond_a_limit_is_refused() {
    let mut bomb = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_string();
    (1..20).for_each(|level| {
        writeln!(bomb, "a{level}: &a{level} [{}]", format!("*a{},", level - 1).repeat(8)).unwrap()
    });
    for (text, expected) in [
        (bomb, "with its anchors expanded"),
        ("a: &a [*a]".into(), "an anchor is used inside itself"),
        ("[".repeat(40) + &"]".repeat(40), "nest more than 32 deep"),
        ("#".repeat(limits::FILE_BYTES + 1), "larger than 16 MiB"),
        (chain(limits::STEPS + 1, ""), "there are 100001 steps"),
        (format!("{{kind: Job, name: a, run: {}}}", "x".repeat(128 << 10)), "longer than 127 KiB"),
    ] {
        let found = problems(text);
        assert!(found.len() == 1 && found[0].contains(expected), "{expected}: {found:?}");
    }
    assert_eq!(problems(chain(1000, "").replace("after: s", "after: t")).len(), limits::PROBLEMS);
}
