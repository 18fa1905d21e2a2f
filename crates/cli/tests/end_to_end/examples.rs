//! Every file in `examples/` does what it says, and `make demo` gets its numbers right.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Neap, Outcome, PROGRAM, repository};

#[test]
fn each_example_does_what_it_says() {
    let neap = Neap::new();
    for example in fs::read_dir(repository().join("examples")).unwrap().map(|entry| entry.unwrap().path()) {
        let (command, expected) = match example.file_name().unwrap().to_str().unwrap() {
            "hello.yaml" => ("run --param who=you", "hello, you\n"),
            "fan-out.yaml" => ("run", "sum    | the sum is 285\n"),
            "retries.yaml" => ("run", "attempt 1\nattempt 2\nattempt 3\n"),
            "queues.yaml" => {
                ("apply", "queue research created\nqueue retail created\nqueue retail/adhoc created\n")
            }
            "etcd.yaml" | "night" | "opensearch.yaml" | "retail" | "stream" | "tides" => continue,
            other => panic!("{other} has no test"),
        };
        assert_eq!(Outcome::of(neap.command(command).arg(example)).expect(0).stdout, expected);
    }
}

fn rows(file: &Path) -> Vec<Vec<String>> {
    fs::read_to_string(file)
        .unwrap()
        .lines()
        .skip(1)
        .map(|line| line.split(',').map(String::from).collect())
        .collect()
}

/// Where each of a step's attempts worked.
fn directories(neap: &Neap, step: usize) -> Vec<PathBuf> {
    let run = neap.get("r1");
    let attempts = run["steps"][step]["attempts"].as_array().unwrap().iter();
    attempts.map(|attempt| neap.home.join(format!("tasks/r1-{}/work", attempt["serial"]))).collect()
}

#[test]
fn the_demo_installs_spark_and_reports_what_the_raw_data_adds_up_to() {
    let neap = Neap::untouched();
    let demo = Outcome::of(
        neap.program("make").arg("-sC").arg(repository()).args(["demo", &format!("NEAP={PROGRAM}")]),
    );
    let demo = demo.expect(0).says("installing Spark 4.1").says("r1 succeeded");
    assert!(
        demo.stdout.contains("aggregated by Spark 4.1.") && demo.stdout.contains(",4]"),
        "{}",
        demo.stdout
    );

    let products = rows(&directories(&neap, 0)[0].join("products.csv"));
    let files = directories(&neap, 1).into_iter().flat_map(|work| fs::read_dir(work.join("orders")).unwrap());
    let sold: Vec<_> =
        files.flat_map(|file| rows(&file.unwrap().path())).filter(|order| order[4] == "sold").collect();
    let mut expected = BTreeMap::new();
    for order in &sold {
        let product = &products[order[2].parse::<usize>().unwrap()];
        let cents = order[3].parse::<u64>().unwrap() * product[2].parse::<u64>().unwrap();
        for key in
            [(&*product[1], &*order[0]), (&product[1], "total"), ("total", &order[0]), ("total", "total")]
        {
            *expected.entry(key).or_insert(0) += cents;
        }
    }

    let report: Vec<Vec<_>> = demo
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("report    | "))
        .map(|line| line.split_whitespace().collect())
        .collect();
    let number = |text: &str| text.replace([',', '.'], "").parse::<u64>().unwrap();
    let cells = report[2..].iter().flat_map(|row| {
        report[1].iter().zip(&row[1..]).map(|(region, cell)| ((row[0], *region), number(cell)))
    });
    assert_eq!(cells.collect::<BTreeMap<_, _>>(), expected);
    assert_eq!((number(report[0][4]), expected.len()), (sold.len() as u64, 30));
}

/// The code blocks of one language in the README and the manual.
pub fn blocks(language: &str) -> Vec<String> {
    let pages = fs::read_dir(repository().join("docs")).unwrap().map(|page| page.unwrap().path());
    let text: String =
        pages.chain([repository().join("README.md")]).map(|page| fs::read_to_string(page).unwrap()).collect();
    text.split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().into())
        .collect()
}

#[test]
fn the_manuals_manifests_are_valid_and_its_api_calls_work() {
    let neap = Neap::new();
    ["extract.py", "aggregate.py", "train.py", "tool.tar.gz"].iter().for_each(|file| neap.write(file, ""));
    let manifests: Vec<_> = blocks("yaml").into_iter().filter(|block| block.contains("kind: ")).collect();
    assert!(manifests.len() >= 4);
    for manifest in manifests {
        neap.write("manual.yaml", &manifest);
        Outcome::of(neap.command("check manual.yaml").env("NEAP_URL", "http://any-size.invalid")).expect(0);
    }
    let calls = blocks("sh").into_iter().find(|block| block.contains("curl")).unwrap();
    let outcome =
        Outcome::of(neap.program("bash").args(["-ec", &format!("neap() {{ {PROGRAM} \"$@\"; }}\n{calls}")]));
    assert!(outcome.expect(0).stdout.ends_with("}hello\n"));
}

#[test]
fn the_night_pool_does_the_same_work_on_far_fewer_node_hours() {
    let (neap, folder) = (Neap::untouched(), repository().join("examples/tides"));
    let compared =
        Outcome::of(neap.command("sim -o json week.yaml --with night-pool.yaml").current_dir(folder))
            .expect(0)
            .json();
    let [before, after] = [&compared["before"], &compared["after"]];
    let hours = |report: &serde_json::Value| report["node_hours"].as_f64().unwrap();
    assert!(
        (hours(before) - 40.0 * before["hours"].as_f64().unwrap()).abs() < 1e-6
            && hours(after) < 0.55 * hours(before)
    );
    assert!([before, after].iter().all(|report| report["runs"] == 1610
        && report["unfinished_runs"] == 0
        && report["stopped_tasks"] == 0));
    assert!(!neap.home.exists());
}
