//! Replicas that share a real PostgreSQL: forwarding, failover and fencing, and the move from SQLite.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::api::Api;
use crate::harness::{Neap, Outcome, gate, is_alive, kill, signal, until};
use crate::postgres_server::PostgresServer;
use crate::spark::servers::S3;
use crate::tls::write_certificates;

/// `neap server`, in the foreground.
struct Replica {
    neap: Arc<Neap>,
    process: Child,
}

impl Replica {
    fn spawn(neap: Arc<Neap>, database: &PostgresServer, options: &str) -> Self {
        let log = File::options().append(true).create(true).open(neap.path("log")).unwrap();
        let mut server = neap.command(&format!("server {options}"));
        Self { process: server.env("NEAP_DATABASE", database.url()).stderr(log).spawn().unwrap(), neap }
    }

    #[track_caller]
    fn start(neap: impl Into<Arc<Neap>>, database: &PostgresServer) -> Self {
        Self::spawn(neap.into(), database, "").ready()
    }

    #[track_caller]
    fn ready(mut self) -> Self {
        until(|| {
            assert!(self.process.try_wait().unwrap().is_none(), "it has ended");
            self.probe("readyz").ends_with(" 200")
        });
        self
    }

    /// The answer and its status, with no token.
    fn probe(&self, name: &str) -> String {
        let mut curl = self.neap.program("curl");
        curl.args([
            "--silent",
            "--noproxy",
            "*",
            "--write-out",
            " %{http_code}",
            "--unix-socket",
            "home/socket",
        ]);
        Outcome::of(curl.arg(format!("http://localhost/{name}"))).stdout.replace('\n', "")
    }

    fn leads(&self) -> bool {
        self.probe("readyz") == "leading 200"
    }

    fn pid(&self) -> u32 {
        self.process.id()
    }

    fn restart(&mut self, database: &PostgresServer) {
        self.process.wait().unwrap();
        *self = Self::start(self.neap.clone(), database);
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        if self.process.try_wait().unwrap().is_none() {
            signal(self.pid(), Signal::CONT);
            self.neap.call("server stop --all");
            _ = self.process.kill();
            _ = self.process.wait();
        }
        if std::thread::panicking() {
            eprintln!("the log of {}:\n{}", self.neap.home.display(), self.neap.read("log"));
        }
    }
}

/// The first leads, and its home has the work.
fn pair(database: &PostgresServer) -> [Replica; 2] {
    [(); 2].map(|()| Replica::start(Neap::new(), database))
}

fn refused(neap: &Neap, database: &PostgresServer, command: &str) -> Outcome {
    let mut process = neap.spawn(&format!("{command} --database {}", database.url()));
    until(|| process.try_wait().unwrap().is_some());
    let outcome = Outcome::from(process.wait_with_output().unwrap()).expect(3);
    assert!(!outcome.stderr.contains("hunter2"), "{outcome:?}");
    outcome
}

fn epoch(database: &PostgresServer) -> i64 {
    database.client().query_one("SELECT epoch FROM lease", &[]).unwrap().get(0)
}

/// A run whose one task waits for the file `go`, and then fails with 7. Gives its pid too.
fn long_task(neap: &Neap) -> (String, u32) {
    let run = neap.submit(&format!(
        "kind: Job\nname: long\nrun: echo before; echo $$ >> $HERE/pid; {}; echo after; exit 7",
        gate("go")
    ));
    (run, neap.pids("pid", 1)[0])
}

#[track_caller]
fn finish_long_task(started_by: &Neap, asked: &Neap, (run, pid): (String, u32)) {
    assert!(is_alive(pid));
    started_by.write("go", "");
    asked.call(&format!("wait {run}")).expect(1).says("exit code 7");
    assert_eq!(
        (asked.ok(&format!("logs {run}")), started_by.pids("pid", 1)),
        ("before\nafter\n".into(), vec![pid])
    );
}

#[test]
fn a_paused_leader_is_replaced_and_wakes_as_a_follower_that_the_keeper_ignores() {
    let database = PostgresServer::new();
    let [first, second] = pair(&database);
    let (task, old_epoch) = (long_task(&second.neap), epoch(&database));
    let mut logs = second.neap.spawn(&format!("logs -f {}", task.0));
    let mut lines = BufReader::new(logs.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "before");

    signal(first.pid(), Signal::STOP);
    assert_eq!(second.neap.ok("run -- echo meanwhile"), "meanwhile\n");
    assert!(second.leads());
    let newer = long_task_of_another(&second.neap);
    let mut keeper = UnixStream::connect(first.neap.home.join("keeper/socket")).unwrap();
    writeln!(keeper, "{}", json!({"Lead": old_epoch})).unwrap();
    assert!(BufReader::new(keeper).lines().next().is_none(), "the keeper greeted a deposed leader");

    signal(first.pid(), Signal::CONT);
    until(|| first.probe("readyz") == "following 200");
    assert_eq!(first.neap.ok("run -- echo forwarded"), "forwarded\n");
    assert!(is_alive(newer));
    finish_long_task(&second.neap, &first.neap, task);
    assert_eq!(lines.collect::<Vec<_>>(), ["after"]);
    assert!(logs.wait().unwrap().success());
}

#[test]
fn a_paused_leader_that_wakes_doubles_no_due_time() {
    let database = PostgresServer::new();
    let [first, second] = pair(&database);
    first
        .neap
        .apply("{kind: Job, name: tick, schedule: 1s, run: 'echo $NEAP_DUE_TIME >> $HERE/ticks'}")
        .expect(0);
    let ticks = || first.neap.read("ticks");
    let tick = || {
        let before = ticks();
        until(|| ticks() != before);
    };
    tick();
    signal(first.pid(), Signal::STOP);
    until(|| second.leads());
    tick();
    signal(first.pid(), Signal::CONT);
    until(|| first.probe("readyz") == "following 200");
    tick();
    first.neap.assert_one_run_a_second("tick", ticks);
}

/// One that a deposed leader does not know, and would stop if it could.
fn long_task_of_another(neap: &Neap) -> u32 {
    neap.submit("kind: Job\nname: newer\nrun: echo $$ > $HERE/newer; exec sleep 1000");
    neap.pids("newer", 1)[0]
}

#[test]
fn a_follower_forwards_everything_over_tls_but_answers_for_itself() {
    let database = PostgresServer::new();
    // Each has an authority of its own, and the first's certificate does not name its address.
    let [leader, follower] = ["127.0.0.2", "127.0.0.1"].map(|ip| {
        let neap = Neap::with_settings(&format!(
            "{{listen: '{ip}:0', tls_cert: $HERE/cert.pem, tls_key: $HERE/key.pem}}"
        ));
        write_certificates(&neap);
        Replica::start(neap, &database)
    });
    let (neap, leaders) = (&follower.neap, leader.neap.json("info"));
    let own = neap.json("info");
    assert_eq!((&own["pid"], &own["replica"]["leader"]["url"]), (&json!(follower.pid()), &leaders["url"]));
    assert_eq!([&own, &leaders].map(|info| &info["replica"]["is_leader"]), [false, true]);
    assert!(neap.ok("info").contains(&format!("leader:   {}", leaders["url"].as_str().unwrap())));
    assert_eq!([follower.probe("healthz"), follower.probe("readyz")], ["ok 200", "following 200"]);
    assert!(follower.probe("api/v1/info").ends_with(" 401"));

    neap.write("large", &"x".repeat(3 << 20));
    assert_eq!(
        neap.run("{kind: Job, name: a, files: [large], run: wc -c < large}").expect(0).stdout,
        "3145728\n"
    );
    let gateway = Api { url: format!("https://{}", own["http"].as_str().unwrap()), ..Api::of(neap) };
    let page = Outcome::of(
        gateway.curl("/").arg("-HHost: r1.ui.localhost").arg("--cacert").arg(neap.path("ca.pem")),
    );
    assert_eq!(page.stdout, "r1 has run no such Spark task\n");

    assert_eq!(neap.json("server stop")["pid"], follower.pid());
    assert!(leader.leads() && !is_alive(follower.pid()));
    let said = [own.to_string(), neap.read("log"), neap.read("home/postgres.json")].concat();
    assert!(said.contains("postgres://neap@") && !said.contains("hunter2"), "{said}");
}

#[test]
fn a_replica_with_tls_forwards_nothing_in_the_clear() {
    let database = PostgresServer::new();
    let _plain = Replica::start(Neap::new(), &database);
    let neap = Neap::with_settings("{tls_cert: $HERE/cert.pem, tls_key: $HERE/key.pem}");
    write_certificates(&neap);
    Replica::start(neap, &database).neap.call("get runs").expect(3).says("the leader has none");
}

#[test]
fn a_leader_that_is_told_to_stop_gives_up_its_lease() {
    let database = PostgresServer::new();
    // Started together, in an empty database.
    let mut replicas =
        [(); 2].map(|()| Replica::spawn(Neap::new().into(), &database, "")).map(Replica::ready);
    find_leader(&mut replicas);
    let [mut first, second] = replicas;
    let task = long_task(&second.neap);
    // So that it cannot simply run out.
    let for_ever = "CREATE FUNCTION prolong() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.expires = 'infinity'; RETURN NEW; END $$;
        CREATE TRIGGER prolong BEFORE UPDATE ON lease FOR EACH ROW WHEN (NEW.holder IS NOT NULL) EXECUTE FUNCTION prolong();
        UPDATE lease SET epoch = epoch";
    database.client().batch_execute(for_ever).unwrap();
    signal(first.pid(), Signal::TERM);
    assert!(first.process.wait().unwrap().success());
    until(|| second.leads());
    finish_long_task(&second.neap, &second.neap, task);
}

#[test]
fn a_replica_with_another_token_key_or_machine_is_refused() {
    let database = PostgresServer::new();
    let (old, new) = (["a", "1"].map(|digit| digit.repeat(64)), ["b", "2"].map(|digit| digit.repeat(64)));
    let having = |token: &str, key: &str| {
        let neap = Neap::with_settings("{token_file: $HERE/token, secrets_key_file: $HERE/key}");
        neap.write("token", token);
        neap.write("key", key);
        neap
    };
    let first = Replica::start(having(&old[0], &old[1]), &database);
    assert_eq!(first.neap.ok("token").trim(), old[0]);
    refused(&having(&new[0], &old[1]), &database, "server").says("the same `token_file`");
    refused(&having(&old[0], &new[1]), &database, "server").says("the same `secrets_key_file`");
    refused(&having("short", &old[1]), &database, "server").says("at least 16");
    refused(&having(&new[0], &new[1]), &database, "server --replace-shared").says("another replica leads");

    let [tokens, keys] = [0, 1].map(|at| format!("{}\n{}\n", new[at], old[at]));
    let rotated = Replica::start(having(&tokens, &keys), &database);
    first.neap.ok("server stop");
    until(|| rotated.leads());
    refused(&first.neap, &database, "server").says("is not the one");
    rotated.neap.ok("server stop");

    let elsewhere = r#"UPDATE facts SET value = jsonb_set(value::jsonb, '{machine,id}', '"other"') WHERE name = 'workplace'"#;
    database.client().batch_execute(elsewhere).unwrap();
    refused(&rotated.neap, &database, "server").says("need `--kubernetes`");
    let heir = Replica::spawn(Neap::new().into(), &database, "--replace-shared").ready();
    assert_eq!(heir.neap.ok("run -- echo here"), "here\n");
}

#[test]
fn a_bad_database_is_named_and_its_password_is_not() {
    let neap = Neap::untouched();
    let outcomes = [
        neap.call("server --database mysql://ann:hunter2@db/neap").expect(2).says("is not PostgreSQL's"),
        neap.call("server --database postgres://ann:hunter2@%2Fnowhere/neap")
            .expect(3)
            .says("cannot open the database postgres://ann@"),
        Outcome::of(neap.command("server --help").env("NEAP_DATABASE", "postgres://ann:hunter2@db/neap"))
            .expect(0),
        Neap::with_settings("databse: postgres://ann:hunter2@db/neap")
            .call("server")
            .expect(2)
            .says("`database`"),
    ];
    assert!(!format!("{outcomes:?}").contains("hunter2"), "{outcomes:?}");
}

#[test]
fn a_home_moves_into_postgres_with_its_history_its_secrets_and_its_running_task() {
    let (database, neap) = (PostgresServer::new(), Neap::new());
    neap.call_with_input("secret set db", "swordfish").expect(0);
    neap.apply("{kind: Job, name: a, env: {DB: {secret: db}}, run: 'echo ${#DB}'}").expect(0);
    neap.ok("run a");
    let task = long_task(&neap);
    let before = neap.get("r1");
    refused(&neap, &database, "server move").says("already running");
    // So that its latest commits are only in the write-ahead log.
    kill(neap.server_pid());
    refused(&neap, &database, "server").says("`neap server move`");
    database.client().batch_execute("CREATE TABLE orders ()").unwrap();
    refused(&neap, &database, "server move").says("not empty").says("`orders`");
    database.client().batch_execute("DROP TABLE orders").unwrap();

    let files = || ["neap.db", "neap.db-wal"].map(|name| fs::read(neap.home.join(name)).unwrap());
    let untouched = files();
    assert!(neap.ok(&format!("server move --database {}", database.url())).contains("run `neap server`"));
    assert!(files() == untouched);
    neap.call("get runs").expect(3).says("is in PostgreSQL");
    refused(&neap, &PostgresServer::new(), "server").says("belongs to another database");

    let other = Replica::start(Neap::new(), &database);
    assert_eq!((other.neap.get("r1"), other.neap.ok("logs r1")), (before, "9\n".into()));
    assert_eq!((other.neap.ok("run --detach a"), other.neap.ok("logs -f r3")), ("r3\n".into(), "9\n".into()));
    finish_long_task(&neap, &other.neap, task);
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn a_move_puts_the_uploads_in_s3_and_for_kubernetes_the_logs_too() {
    let (database, s3, neap) =
        (PostgresServer::new(), S3::start_at(&S3::install(), "127.0.0.1"), Neap::new());
    neap.write("words", "uploaded\n");
    neap.apply("{kind: Job, name: a, files: [words], run: cat words}").expect(0);
    neap.ok("server stop");
    let keys = format!("access_key: {}, secret_key: {}", S3::KEY, S3::SECRET);
    let s3_setting = format!("s3: {{url: 's3://lake/neap', endpoint: '{}', {keys}}}", s3.endpoint);
    neap.write("home/config.yaml", &format!("database: '{}'\n{s3_setting}", database.url()));
    assert_eq!(neap.json("server move")["uploads"], 1);
    fs::remove_dir_all(neap.home.join("blobs")).unwrap();
    assert_eq!(neap.ok("run a"), "uploaded\n");

    let (database, for_pods) = (PostgresServer::new(), Neap::new());
    for_pods.ok("run -- echo only the home had this");
    for_pods.ok("server stop");
    let s3_setting = s3_setting.replace("lake/neap", "lake/pods");
    for_pods.write(
        "home/config.yaml",
        &format!("database: '{}'\nkubernetes: {{name: neap}}\n{s3_setting}", database.url()),
    );
    for_pods.ok("server move");
    assert!(s3.call("GET", "lake/pods/logs/r1/1.0").stdout.contains("only the home had this"));
}

/// Clients that submit to every replica without a pause, beside one run of very many quick tasks.
struct Load {
    /// Its directory has the file in which each task notes that it began.
    witness: Arc<Neap>,
    acknowledged: Arc<Mutex<Vec<String>>>,
    is_over: Arc<AtomicBool>,
    clients: Vec<JoinHandle<()>>,
    long_task: (String, u32),
}

impl Load {
    fn on(replicas: &[Replica]) -> Self {
        let witness = replicas[0].neap.clone();
        let note =
            "run: echo $NEAP_RUN_ID $NEAP_INDEX $NEAP_ATTEMPT $$ $NEAP_PARAM_TAG >> $HERE/starts; echo $$";
        witness.apply(&format!("kind: Job\nname: one\ncpu: 0.5\nparams: {{tag: none}}\n{note}")).expect(0);
        witness.apply("{kind: Queue, name: bulk, max: {cpu: 1}}").expect(0);
        let long_task = long_task(&witness);
        witness.submit(&format!("kind: Job\nname: many\nqueue: bulk\ncount: 1000000\n{note}"));
        let (acknowledged, is_over) = (Arc::<Mutex<Vec<_>>>::default(), Arc::<AtomicBool>::default());
        let client = |(number, replica): (usize, &Replica)| {
            let (neap, acknowledged, is_over) = (replica.neap.clone(), acknowledged.clone(), is_over.clone());
            std::thread::spawn(move || {
                for serial in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    let tag = format!("{number}-{serial}");
                    let outcome = neap.call(&format!("run --detach one --param tag={tag}"));
                    acknowledged
                        .lock()
                        .unwrap()
                        .extend((outcome.code == 0).then(|| format!("{} {tag}", outcome.stdout.trim())));
                }
            })
        };
        let clients = replicas.iter().chain(replicas).enumerate().map(client).collect();
        Self { witness, acknowledged, is_over, clients, long_task }
    }

    /// Waits until more has been acknowledged, and more has run.
    fn goes_on(&self) {
        let counts =
            || (self.acknowledged.lock().unwrap().len(), self.witness.read("starts").lines().count());
        let before = counts();
        until(|| counts().0 > before.0 + 10 && counts().1 > before.1 + 50);
    }

    fn check(mut self, neap: &Neap) {
        self.is_over.store(true, Ordering::Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        finish_long_task(&self.witness, neap, self.long_task.clone());
        neap.ok("cancel r2");
        until(|| {
            ["waiting", "running"]
                .iter()
                .all(|state| neap.json(&format!("get runs --state {state}")) == json!([]))
        });

        let starts = self.witness.read("starts");
        let starts: Vec<Vec<_>> = starts.lines().map(|line| line.split(' ').collect()).collect();
        let tagged: Vec<_> = starts.iter().filter(|words| words.len() == 5).collect();
        let tags: BTreeSet<_> = tagged.iter().map(|words| words[4]).collect();
        assert_eq!(tags.len(), tagged.len(), "a submission ran twice");
        let ran: BTreeSet<_> = tagged.iter().map(|words| format!("{} {}", words[0], words[4])).collect();
        let acknowledged = self.acknowledged.lock().unwrap();
        assert_eq!(
            acknowledged.iter().find(|run| !ran.contains(*run)),
            None,
            "it was acknowledged, and never ran"
        );

        let mut started: BTreeSet<_> = starts.iter().map(|words| words[..4].join(" ")).collect();
        for run in neap
            .json("get runs --limit 100000")
            .as_array()
            .unwrap()
            .iter()
            .filter(|run| run["name"] != "long")
        {
            let id = run["id"].as_str().unwrap();
            for attempt in run["steps"][0]["attempts"].as_array().unwrap() {
                let has_begun = started.remove(&format!("{id} {} 1 {}", attempt["index"], attempt["pid"]));
                let was_cancelled = id == "r2" && attempt["cause"] == "cancelled";
                assert!(
                    was_cancelled
                        || has_begun && attempt["exit_code"] == 0 && attempt["cause"] == Value::Null,
                    "{id}: {attempt}"
                );
            }
        }
        assert_eq!(started, BTreeSet::new(), "these began, and have no record");
        println!("{} submissions were acknowledged, and {} tasks ran", acknowledged.len(), starts.len());
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

/// Puts the leader first.
fn find_leader(replicas: &mut [Replica; 2]) {
    until(|| {
        replicas.reverse();
        replicas[0].leads()
    });
}

fn under_load(rounds: usize, mut fault: impl FnMut(&mut PostgresServer, &mut [Replica; 2], &Load)) {
    let mut database = PostgresServer::new();
    let mut replicas = pair(&database);
    let load = Load::on(&replicas);
    for _ in 0..rounds {
        load.goes_on();
        find_leader(&mut replicas);
        fault(&mut database, &mut replicas, &load);
    }
    load.goes_on();
    load.check(&replicas[0].neap);
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn killing_the_leader_under_load_loses_nothing_and_doubles_nothing() {
    under_load(6, |database, [leader, follower], load| {
        kill(leader.pid());
        until(|| follower.leads());
        load.goes_on();
        leader.restart(database);
    });
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn pausing_the_leader_under_load_loses_nothing_and_doubles_nothing() {
    under_load(6, |_, [leader, follower], load| {
        signal(leader.pid(), Signal::STOP);
        until(|| follower.leads());
        load.goes_on();
        signal(leader.pid(), Signal::CONT);
        until(|| leader.probe("readyz") == "following 200");
    });
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn recovery_can_be_cut_short_at_any_point() {
    under_load(2, |database, [leader, follower], _| {
        // The follower dies while it loads the state.
        let mut blocker = database.client();
        kill(leader.pid());
        blocker.batch_execute("BEGIN; LOCK pools").unwrap();
        let waiting = "SELECT FROM pg_locks WHERE relation = 'pools'::regclass AND NOT granted";
        until(|| !blocker.query(waiting, &[]).unwrap().is_empty());
        kill(follower.pid());
        drop(blocker);
        for _ in 0..12 {
            let before = epoch(database);
            let recovering = Replica::spawn(follower.neap.clone(), database, "");
            until(|| epoch(database) != before);
            // The pause only picks the point of the kill; nothing depends on its length.
            std::thread::sleep(Duration::from_micros(fastrand::u64(..300_000)));
            kill(recovering.pid());
        }
        follower.restart(database);
        leader.restart(database);
    });
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn the_database_may_restart_crash_and_stay_away() {
    let mut faults = [(Signal::INT, false), (Signal::QUIT, false), (Signal::QUIT, true)].into_iter().cycle();
    under_load(6, |database, replicas, _| {
        let (how, outlasts_the_lease) = faults.next().unwrap();
        database.stop(how);
        if outlasts_the_lease {
            until(|| replicas.iter().all(|replica| replica.probe("readyz") == "no leader 503"));
            assert_eq!(replicas[0].probe("healthz"), "ok 200");
            assert_eq!(replicas[0].neap.json("info")["replica"]["leader"], Value::Null);
        }
        database.start();
    });
}

#[test]
#[ignore = "slow: `make test-cluster` runs it"]
fn clients_that_follow_a_run_ride_out_a_dead_leader_and_a_database_crash() {
    let mut database = PostgresServer::new();
    let [leader, follower] = pair(&database);
    let neap = &follower.neap;
    neap.write(
        "job.yaml",
        &format!("kind: Job\nname: a\nrun: echo 1; {}; echo 2; {}; echo 3", gate("go"), gate("end")),
    );
    let mut run = neap.spawn("run job.yaml");
    let mut lines = BufReader::new(run.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "1");
    let wait = neap.spawn("wait r1");
    kill(leader.pid());
    neap.write("go", "");
    assert_eq!(lines.next().unwrap(), "2");
    database.stop(Signal::QUIT);
    neap.write("end", "");
    until(|| follower.probe("readyz") == "no leader 503");
    database.start();
    assert_eq!(lines.collect::<Vec<_>>(), ["3"]);
    [run, wait]
        .into_iter()
        .for_each(|client| _ = Outcome::from(client.wait_with_output().unwrap()).expect(0));
}
