//! Output: whole, once, in order, and live.

use std::io::{BufRead, BufReader, Read};

use crate::harness::{Neap, gate, kill};

fn numbers(count: u32) -> String {
    (1..=count).map(|number| format!("{number}\n")).collect()
}

#[test]
fn any_bytes_come_back_as_they_were_written() {
    let neap = Neap::new();
    let mut random = fastrand::Rng::with_seed(1);
    let bytes: Vec<_> = (0..3_000_000).map(|_| random.u8(..)).collect();
    std::fs::write(neap.path("bytes"), &bytes).unwrap();
    for command in ["run -- cat bytes", "logs r1"] {
        assert!(neap.command(command).output().unwrap().stdout == bytes, "{command}");
    }
    assert!(neap.json("logs r1").as_array().unwrap().len() > 10_000);
}

#[test]
fn a_follower_misses_and_repeats_nothing_through_rotation_and_a_killed_server() {
    let neap = Neap::with_settings("{log_file_size: 16Ki, log_files: 10000}");
    let run = neap.submit(&format!("kind: Job\nname: a\nrun: seq 100000; {}; seq 100001 200000", gate("go")));
    let mut follower = neap.spawn(&format!("logs -f {run}"));
    let (mut stdout, mut seen) = (BufReader::new(follower.stdout.take().unwrap()), String::new());
    while !seen.ends_with("\n100000\n") {
        assert!(stdout.read_line(&mut seen).unwrap() > 0);
    }
    kill(neap.server_pid());
    neap.write("go", "");
    stdout.read_to_string(&mut seen).unwrap();
    assert!(follower.wait().unwrap().success() && seen == numbers(200_000));
    assert!(std::fs::read_dir(neap.home.join("logs/r1")).unwrap().count() > 10);
}

#[test]
fn a_flood_and_an_endless_line_are_cut_and_marked() {
    let neap = Neap::with_settings("{log_file_size: 1Mi, log_files: 3}");
    neap.ok("run --detach -- seq 2000000");
    neap.ok("wait r1");
    let text = neap.ok("logs r1");
    assert!(
        text.starts_with("1\n2\n")
            && text.ends_with("\n2000000\n")
            && text.contains("[neap: the log passed its size limit")
    );
    assert!(text.len() < 4 << 20);
    let text = neap.ok("run -- sh -c 'head -c 50000000 /dev/zero | tr \"\\0\" x; echo; echo next'");
    assert!(text == "x".repeat(256 << 10) + " [neap: line cut at 256 KiB]\nnext\n");
}

#[test]
fn lines_of_several_tasks_are_prefixed_filtered_and_never_mixed() {
    let neap = Neap::new();
    let outcome = neap.run(
        "kind: Workflow\nname: w\nsteps:
          many: {count: 4, run: seq 20000}
          last: {after: many, run: printf 'half '; printf 'error\\n' >&2; printf line}",
    );
    let live = outcome.expect(0).says("last | error\n").stdout;
    for text in [live, neap.ok("logs r1")] {
        for index in 0..4 {
            let own = text.lines().filter_map(|line| line.strip_prefix(&format!("many[{index}] | ")));
            assert!(own.eq(numbers(20_000).lines()));
        }
        assert!(text.contains("last | half line\n"));
    }
    assert_eq!(neap.ok("logs r1 many --index 2 --grep '^1999[89]$'"), "19998\n19999\n");
    let lines = neap.json("logs r1 last --grep err");
    assert_eq!([&lines[0]["stream"], &lines[0]["text"]], ["stderr", "error"]);
    assert_eq!(
        neap.ok("logs r1 last --grep err -t"),
        format!("{} error\n", lines[0]["time"].as_str().unwrap())
    );
    neap.call("logs r1 lats").expect(3).says("did you mean `last`?");
}

#[test]
fn files_in_the_log_directory_are_collected_and_links_are_not_followed() {
    let neap = Neap::new();
    neap.run("kind: Job\nname: a\nrun: echo out; printf inside > $NEAP_LOG_DIR/app.log; ln -s $NEAP_HOME/token $NEAP_LOG_DIR/token").expect(0);
    assert_eq!(neap.ok("logs r1"), "out\n==> app.log <==\ninside\n");
}
