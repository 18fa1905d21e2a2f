//! The lease, the fence, and connections to PostgreSQL.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::sync::Barrier;
use std::time::Duration;

use neap_model::Changes;
use neap_spec::State;
use neap_store::{Coordinator, Epoch, Error, Lease, Location, PostgresUrl, Store};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::Signal;

use crate::postgres_server::PostgresServer;
use crate::{creating, history};

const LONG: Duration = Duration::from_secs(3600);

struct Rig {
    server: PostgresServer,
    url: PostgresUrl,
    coordinator: Coordinator,
}

impl Rig {
    fn new() -> Self {
        let server = PostgresServer::new();
        let url: PostgresUrl = server.url().parse().unwrap();
        Store::open(&Location::Postgres(url.clone())).unwrap();
        Self { server, coordinator: Coordinator::connect(&url).unwrap(), url }
    }

    /// Its lease has run out at once, so that another can take it.
    fn leader(&mut self, name: &str) -> (Store, Epoch) {
        let epoch = self.coordinator.take(name, Duration::ZERO).unwrap().unwrap();
        let mut store = Store::lead(&self.url, epoch).unwrap();
        store.load().unwrap();
        (store, epoch)
    }

    /// What the leader's commit would say to the fence.
    fn fence(&self) -> String {
        self.server
            .client()
            .query_one("SELECT format('SELECT fence(%s, %s)', epoch, writer) FROM lease", &[])
            .unwrap()
            .get(0)
    }
}

fn run(id: u64) -> Changes {
    creating(&[history(id, "a/x", State::Running)])
}

fn runs(store: &mut Store) -> Vec<u64> {
    store.load().unwrap().runs.iter().map(|history| history.run.id.0).collect()
}

#[test]
fn one_holds_the_lease_until_it_runs_out_or_is_given_up() {
    let Rig { server: _server, coordinator: mut lease, .. } = Rig::new();
    let first = lease.take("a", LONG).unwrap().unwrap();
    assert_eq!(lease.take("b", LONG).unwrap(), None);
    assert_eq!(lease.lease().unwrap(), Some(Lease { epoch: first, holder: "a".into() }));

    lease.renew(first, Duration::ZERO).unwrap();
    assert_eq!(lease.lease().unwrap(), None);
    let second = lease.take("b", LONG).unwrap().unwrap();
    assert!(matches!(lease.renew(first, LONG), Err(Error::Deposed)));
    assert!(matches!(lease.replace(first, "colour", "red"), Err(Error::Deposed)));
    lease.release(first).unwrap();
    assert_eq!(lease.take("a", LONG).unwrap(), None);

    let after_a_restart = lease.take("b", LONG).unwrap().unwrap();
    lease.release(after_a_restart).unwrap();
    assert!(matches!(lease.renew(after_a_restart, LONG), Err(Error::Deposed)));
    assert!(
        [first, second, after_a_restart, lease.take("a", LONG).unwrap().unwrap()].is_sorted_by(|a, b| a < b)
    );
}

#[test]
fn replicas_that_start_together_migrate_once_and_agree() {
    let server = PostgresServer::new();
    let (url, together): (PostgresUrl, _) = (server.url().parse().unwrap(), Barrier::new(8));
    let start = |name: String| {
        together.wait();
        let opened = Store::open(&Location::Postgres(url.clone()));
        together.wait();
        let mut coordinator = opened.and_then(|_| Coordinator::connect(&url)).unwrap();
        (coordinator.propose("first", &name).unwrap(), coordinator.take(&name, LONG).unwrap())
    };
    let outcomes = std::thread::scope(|threads| {
        let started: Vec<_> = (0..8).map(|name| threads.spawn(move || start(name.to_string()))).collect();
        started.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    assert!(outcomes.iter().all(|(first, _)| *first == outcomes[0].0));
    assert_eq!(outcomes.iter().filter(|(_, epoch)| epoch.is_some()).count(), 1);
}

#[test]
fn only_the_latest_leader_can_commit() {
    let mut rig = Rig::new();
    let (mut old, _) = rig.leader("old");
    old.commit(&run(1)).unwrap();
    let (mut new, epoch) = rig.leader("new");
    assert!(matches!(old.commit(&run(2)), Err(Error::Deposed)));
    assert!(matches!(old.load(), Err(Error::Deposed)));
    let mut outsider = Store::open(&Location::Postgres(rig.url.clone())).unwrap();
    assert!(matches!(outsider.commit(&run(3)), Err(Error::Deposed)));
    new.commit(&run(4)).unwrap();
    rig.coordinator.release(epoch).unwrap();
    assert!(matches!(new.commit(&run(5)), Err(Error::Deposed)));
    assert_eq!(runs(&mut outsider), [1, 4]);
}

#[test]
fn a_leader_paused_in_a_transaction_holds_up_nobody_and_stores_nothing() {
    let mut rig = Rig::new();
    let (mut old, epoch) = rig.leader("old");
    old.commit(&run(1)).unwrap();
    let mut paused = rig.server.client();
    paused.batch_execute(&format!("BEGIN; {}; UPDATE runs SET state = 'failed'", rig.fence())).unwrap();

    rig.coordinator.renew(epoch, Duration::ZERO).unwrap();
    let (mut new, _) = rig.leader("new");
    assert!(paused.batch_execute("COMMIT").is_err());
    new.commit(&Changes { plans: Default::default(), ..run(1) }).unwrap();
    assert_eq!(runs(&mut new), [1]);
}

#[test]
fn a_leaders_own_doubtful_commit_cannot_arrive_after_it_has_loaded_again() {
    let mut rig = Rig::new();
    let (mut leader, _) = rig.leader("a");
    let delayed = rig.fence();
    rig.server.client().batch_execute(&delayed).unwrap();
    leader.load().unwrap();
    let refusal = rig.server.client().batch_execute(&delayed).unwrap_err();
    assert_eq!(refusal.as_db_error().unwrap().message(), "deposed");
    leader.commit(&run(1)).unwrap();
}

#[test]
fn connections_are_made_again_after_a_crash_even_on_a_runtimes_thread() {
    let mut rig = Rig::new();
    let (mut leader, epoch) = rig.leader("a");
    let mut reader = Store::connect(&Location::Postgres(rig.url.clone())).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { leader.commit(&run(1)) }).unwrap();

    rig.server.stop(Signal::QUIT);
    assert!(leader.commit(&run(2)).unwrap_err().is_passing());
    assert!(reader.load().unwrap_err().is_passing());
    assert!(rig.coordinator.lease().unwrap_err().is_passing());
    rig.server.start();
    rig.coordinator.renew(epoch, LONG).unwrap();
    runtime.block_on(async { leader.load().and_then(|_| leader.commit(&run(3))) }).unwrap();
    assert_eq!(runs(&mut reader), [1, 3]);
}

#[test]
fn a_frozen_connection_is_given_up_for_a_new_one() {
    let mut rig = Rig::new();
    rig.coordinator.lease().unwrap();
    let find = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'SELECT epoch, holder%'";
    let backend =
        rustix::process::Pid::from_raw(rig.server.client().query_one(find, &[]).unwrap().get(0)).unwrap();
    rustix::process::kill_process(backend, Signal::STOP).unwrap();
    let (frozen, next) = (rig.coordinator.lease(), rig.coordinator.lease());
    rustix::process::kill_process(backend, Signal::CONT).unwrap();
    assert!(frozen.unwrap_err().to_string().contains("has not answered"));
    assert_eq!(next.unwrap(), None);
}

#[test]
fn a_database_in_another_encoding_is_refused() {
    let server = PostgresServer::new();
    server.client().batch_execute("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0").unwrap();
    let url = format!("{}?dbname=latin", server.url());
    let refusal = Store::open(&Location::Postgres(url.parse().unwrap())).err().unwrap();
    assert_eq!(refusal.to_string(), "its encoding is LATIN1, and Neap needs UTF8");
}

#[test]
fn sslmode_says_how_far_the_database_is_trusted() {
    let mut server = PostgresServer::new();
    let folder = server.directory.path().join("data");
    let write = |name: &str, text: &str| {
        std::fs::write(folder.join(name), text).unwrap();
        std::fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o600)).unwrap();
        PostgresServer::hand_over(&folder.join(name));
    };
    let [authority, _] = ["ours", "others"].map(|name| {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, name);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        write(name, &authority.pem());
        authority
    });
    let key = KeyPair::generate().unwrap();
    write(
        "server.crt",
        &CertificateParams::new(["db.test".into()]).unwrap().signed_by(&key, &authority).unwrap().pem(),
    );
    write("server.key", &key.serialize_pem());
    write("pg_hba.conf", "local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n");
    server.client().batch_execute("ALTER ROLE neap PASSWORD 'p@ss'").unwrap();
    server.port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let connect = |port: u16, account: &str, options: &str| {
        let options = options.replace("sslrootcert=", &format!("sslrootcert={}/", folder.display()));
        let url = format!("postgres://neap:{account}:{port}/postgres?hostaddr=127.0.0.1&{options}");
        Store::connect(&Location::Postgres(url.parse().unwrap()))
            .err()
            .map_or("connected".into(), |error| error.to_string())
    };
    let restart = |server: &mut PostgresServer, ssl: &str| {
        server.stop(Signal::QUIT);
        server.options = vec!["--listen_addresses=127.0.0.1".into(), format!("--ssl={ssl}")];
        server.start();
    };

    restart(&mut server, "off");
    assert!(connect(server.port, "p%40ss@db.test", "sslmode=require").contains("does not support TLS"));
    restart(&mut server, "on");
    for (account, options, expected) in [
        ("p%40ss@other.test", "", "connected"),
        ("p%40ss@other.test", "sslmode=require&channel_binding=require", "connected"),
        ("wrong@other.test", "sslmode=require", "password authentication failed"),
        ("p%40ss@db.test", "sslmode=disable", "no pg_hba.conf entry"),
        ("p%40ss@other.test", "sslmode=verify-ca&sslrootcert=ours", "connected"),
        ("p%40ss@db.test", "sslmode=require&sslrootcert=others", "UnknownIssuer"),
        ("p%40ss@db.test", "sslmode=verify-full&sslrootcert=ours", "connected"),
        ("p%40ss@other.test", "sslmode=verify-full&sslrootcert=ours", "not valid for name"),
        ("p%40ss@db.test", "sslmode=verify-full", "UnknownIssuer"),
        ("p%40ss@db.test", "sslmode=verify-full&sslrootcert=missing", "cannot read"),
    ] {
        let outcome = connect(server.port, account, options);
        assert!(outcome.contains(expected), "{account} {options}: {outcome}");
    }
}
