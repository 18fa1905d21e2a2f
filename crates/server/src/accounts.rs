//! This machine's Unix accounts, remembered for a while, since each submission of a user asks for them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use neap_model::Account;
use neap_spec::RunAs;

use crate::hub::lock;

const FRESH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Accounts(Mutex<HashMap<RunAs, (Instant, Option<Account>)>>);

impl neap_core::Accounts for Accounts {
    fn server_is_root(&self) -> bool {
        rustix::process::geteuid().is_root()
    }

    fn find(&self, account: &RunAs) -> Option<Account> {
        let mut known = lock(&self.0);
        if known.get(account).is_none_or(|(since, _)| since.elapsed() > FRESH) {
            known.insert(account.clone(), (Instant::now(), neap_local::find_account(account)));
        }
        known[account].1.clone()
    }
}
