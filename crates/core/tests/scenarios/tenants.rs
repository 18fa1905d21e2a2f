//! Who may change which queue, and which account a user's tasks get.

use neap_core::{Accounts, Credential, Refusal, Rights};
use neap_model::{Account, Token, User};
use neap_spec::{Digest, Period, Role, RunAs};

use crate::rig::{Rig, manifests, submission};

/// Any account but `ghost` exists. A name's id is its length.
struct Machine {
    is_root: bool,
}

impl Accounts for Machine {
    fn server_is_root(&self) -> bool {
        self.is_root
    }

    fn find(&self, account: &RunAs) -> Option<Account> {
        let (name, uid, gid) = match account {
            RunAs::Named(name) => (name.clone(), name.len() as u32, 100),
            RunAs::Ids { uid, gid } => (uid.to_string(), *uid, *gid),
        };
        (name != "ghost").then(|| Account { name, uid, gid, groups: vec![gid], home: None })
    }
}

fn ann() -> Credential {
    Credential::Token(Digest::from([1; 32]))
}

fn rig_with_ann(queues: &[&str]) -> (Rig, Rights) {
    let mut rig = Rig::with_cores(4);
    queues.iter().for_each(|fields| rig.apply(&format!("{{kind: Queue, {fields}}}")));
    let user =
        User { name: "ann".parse().unwrap(), groups: ["etl".parse().unwrap()].into(), is_admin: false };
    let (created_at, expires_at) = (rig.now, rig.now + Period::seconds(60));
    let token = Token { hash: [1; 32].into(), user: user.name.clone(), label: None, created_at, expires_at };
    rig.core.set_user(user).and_then(|()| rig.core.add_token(token)).unwrap();
    let rights = rig.core.policy().rights(&ann(), rig.now).unwrap();
    (rig, rights)
}

#[test]
fn the_highest_role_on_the_way_up_holds_until_the_token_expires() {
    let (mut rig, rights) = rig_with_ann(&[
        "name: a, access: {viewers: '*'}",
        "name: a/b, access: {submitters: 'group:etl', admins: [etl, 'group:ann']}",
        "name: a/b/c, access: {viewers: ann}",
        "name: ab",
    ]);
    let role = |path: &str| {
        [Role::Admin, Role::Submitter, Role::Viewer]
            .into_iter()
            .find(|role| rights.may(*role, &path.parse().unwrap()))
    };
    assert_eq!(
        ["a", "a/b/c", "ab", "default"].map(role),
        [Some(Role::Viewer), Some(Role::Submitter), None, None]
    );
    assert_eq!(rights.reach(Role::Viewer), Some(vec!["a".parse().unwrap()]));
    rig.pass("59s");
    assert!(rig.core.policy().rights(&ann(), rig.now).is_ok());
    rig.pass("1s");
    assert!(matches!(rig.core.policy().rights(&ann(), rig.now), Err(Refusal::Unauthenticated(_))));
}

#[test]
fn a_queue_is_changed_from_above_and_only_its_access_from_within() {
    let (rig, rights) = rig_with_ann(&[
        "name: a/b, weight: 2, access: {admins: ann}",
        "name: a/b/inner, tenant: true, run_as: svc",
        "name: seen, access: {submitters: ann}",
        "name: unseen",
    ]);
    for (fields, is_allowed) in [
        ("name: a/b, weight: 2, access: {admins: [ann, bob]}", true),
        ("name: a/b, weight: 3, access: {admins: ann}", false),
        ("name: a/b, access: {admins: ann}", false),
        ("name: a/sibling, access: {admins: ann}", false),
        ("name: new, access: {admins: ann}", false),
        ("name: a/b/c/d, weight: 9", true),
        ("name: a/b/c, run_as: svc", false),
        ("name: a/b/c, tenant: true", false),
        ("name: a/b/inner, tenant: true, run_as: svc, weight: 5", true),
        ("name: a/b/inner, run_as: svc", false),
        ("name: seen, access: {submitters: ann}", true),
        ("name: seen, access: {admins: ann}", false),
        ("name: unseen", false),
    ] {
        let mut documents =
            vec![(manifests(&format!("{{kind: Queue, {fields}}}")).remove(0), Default::default())];
        assert_eq!(rig.core.authorize_apply(&rights, &mut documents, &[]).is_ok(), is_allowed, "{fields}");
    }
    let may_delete = |path: &str| {
        rights.require_queue_change(rig.core.catalog().queues.get(&path.parse().unwrap()), None).is_ok()
    };
    assert_eq!(["a/b", "a/b/inner"].map(may_delete), [false, false]);
}

#[test]
fn a_users_tasks_need_an_account_that_is_their_tenants_alone() {
    let (rig, rights) = rig_with_ann(&[
        "name: a, run_as: svc, access: {submitters: ann}",
        "name: a/child",
        "name: a/again, run_as: svc",
        "name: a/nested, tenant: true",
        "name: a/root, run_as: '0:7'",
        "name: a/wheel, run_as: '7000:0'",
        "name: a/missing, run_as: ghost",
        "name: a/shared, run_as: shared",
        "name: a/ids, run_as: '7001:7'",
        "name: b, run_as: '6:6'",
    ]);
    let account = |queue: &str, is_root| {
        let mut submission =
            submission(&format!("{{kind: Job, name: j, spark: {{main: a.py}}, queue: {queue}}}"), &[]);
        match rig.core.authorize_run(&rights, &mut submission, &[], &Machine { is_root }) {
            Ok(()) => format!("runs as {}", submission.identity.account.unwrap().name),
            Err(refusal) => refusal.to_string(),
        }
    };
    for (queue, is_root, outcome) in [
        ("a/child", true, "runs as svc"),
        ("a/child", false, "must run as root"),
        ("a/nested", true, "set `run_as` on `a/nested`"),
        ("a/root", true, "is root"),
        ("a/wheel", true, "root's group"),
        ("a/missing", true, "no such account"),
        ("a/shared", true, "another tenant also"),
        ("a/ids", true, "Spark needs an account with a name"),
        ("b", true, "needs the role submitter"),
    ] {
        assert!(account(queue, is_root).contains(outcome), "{queue}: {}", account(queue, is_root));
    }
}
