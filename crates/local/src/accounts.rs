//! Unix accounts: finding them, and working on files with no more rights than one has.

use std::io;
use std::path::Path;

use neap_model::Account;
use neap_spec::RunAs;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::system;

/// It may ask a directory service, and so may block.
pub fn find_account(account: &RunAs) -> Option<Account> {
    let found = match account {
        RunAs::Named(name) => system::account_named(name)?,
        &RunAs::Ids { uid, gid } => {
            Account { name: uid.to_string(), uid, gid, groups: vec![gid], home: None }
        }
    };
    Some(Account { home: found.home.filter(|home| Path::new(home).is_dir()), ..found })
}

pub(crate) fn groups(account: &Account) -> Vec<Gid> {
    account.groups.iter().copied().map(Gid::from_raw).collect()
}

/// Does `work` on this thread with the account's rights, or with the server's if there is none.
///
/// So whatever a task turns a path into meanwhile, it leads to nothing that the task could not reach
/// itself. Only the effective ids change: the account can neither signal nor trace the thread.
pub(crate) fn act_as<T, E: From<io::Error>>(
    account: Option<&Account>,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let Some(account) = account else { return work() };
    let assume = || -> io::Result<Own> {
        let own = Own { uid: geteuid(), gid: getegid(), groups: getgroups()? };
        set_thread_groups(&groups(account))?;
        set_thread_res_gid(None, Gid::from_raw(account.gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(account.uid), None)?;
        Ok(own)
    };
    let _own = assume()?;
    work()
}

/// The thread's own rights, which it gets back when this is dropped.
struct Own {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Drop for Own {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, self.uid, None).and(set_thread_res_gid(None, self.gid, None));
        restored.expect("a thread may always take its saved ids again");
        // Refused only to a server that could not change them in the first place.
        _ = set_thread_groups(&self.groups);
    }
}
