//! What the core must ask of the machine that it runs on, for services.

use neap_model::{Account, Identity};
use neap_spec::{FullPath, RunAs};

use crate::{Accounts, Core};

pub trait Machine: Accounts + Send {
    /// One that nothing else will be given until it is freed.
    fn take_port(&mut self) -> Option<u16>;

    /// One that was taken before a restart.
    fn keep_port(&mut self, port: u16);

    fn free_port(&mut self, port: u16);

    fn is_port_free(&self, port: u16) -> bool;

    /// The folder of one instance's data.
    fn volume(&self, service: &FullPath, index: u32, identity: &Identity) -> String;
}

/// For simulations. It has no accounts, and ports without end.
#[derive(Default)]
struct Imagined {
    last_port: u16,
}

impl Accounts for Imagined {
    fn server_is_root(&self) -> bool {
        false
    }

    fn find(&self, _: &RunAs) -> Option<Account> {
        None
    }
}

impl Machine for Imagined {
    fn take_port(&mut self) -> Option<u16> {
        self.last_port = self.last_port % u16::MAX + 1;
        Some(self.last_port)
    }

    fn keep_port(&mut self, port: u16) {
        self.last_port = self.last_port.max(port);
    }

    fn free_port(&mut self, _: u16) {}

    fn is_port_free(&self, _: u16) -> bool {
        true
    }

    fn volume(&self, service: &FullPath, index: u32, _: &Identity) -> String {
        format!("{service}/{index}")
    }
}

impl Default for Box<dyn Machine> {
    fn default() -> Self {
        Box::new(Imagined::default())
    }
}

impl Core {
    /// Tells it of the ports that are in use.
    pub fn use_machine(&mut self, machine: Box<dyn Machine>) {
        self.outside.machine = machine;
        let lasting = self
            .outside
            .services
            .all
            .values()
            .flat_map(|service| service.record.ports.values().flat_map(|ports| ports.values()));
        let live = self
            .runs
            .values()
            .filter(|run| !run.plan.runs_in_pods)
            .flat_map(|run| run.instances())
            .flat_map(|(_, instance)| &instance.ports);
        lasting.chain(live).for_each(|port| self.outside.machine.keep_port(*port));
    }
}
