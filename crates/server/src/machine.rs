//! What the core asks of this machine.

use std::sync::Arc;

use neap_core::Core;
use neap_local::{Places, Ports};
use neap_model::{Account, Identity, Snapshot};
use neap_spec::{FullPath, RunAs};

use crate::accounts::Accounts;

#[derive(Clone)]
pub(crate) struct Machine {
    pub accounts: Arc<Accounts>,
    pub can_mail: bool,
    pub places: Places,
    pub tenant_places: Places,
}

struct WithPorts(Machine, Ports);

impl Machine {
    /// The core that there was has let go of its ports before the new one keeps them.
    pub fn restore(&self, core: &mut Core, snapshot: Snapshot) {
        *core = Core::restore(snapshot);
        core.can_mail = self.can_mail;
        core.use_machine(Box::new(WithPorts(self.clone(), Ports::default())));
    }
}

impl neap_core::Accounts for WithPorts {
    fn server_is_root(&self) -> bool {
        self.0.accounts.server_is_root()
    }

    fn find(&self, account: &RunAs) -> Option<Account> {
        self.0.accounts.find(account)
    }
}

impl neap_core::Machine for WithPorts {
    fn take_port(&mut self) -> Option<u16> {
        self.1.take()
    }

    fn keep_port(&mut self, port: u16) {
        self.1.keep(port);
    }

    fn free_port(&mut self, port: u16) {
        self.1.free(port);
    }

    fn is_port_free(&self, port: u16) -> bool {
        neap_local::is_port_free(port, true)
    }

    fn volume(&self, service: &FullPath, index: u32, identity: &Identity) -> String {
        let places = if identity.account.is_some() { &self.0.tenant_places } else { &self.0.places };
        places.volumes(service).join(index.to_string()).display().to_string()
    }
}
