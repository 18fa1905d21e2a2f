//! `neap cordon`, `drain` and `uncordon`.

use anyhow::Result;
use neap_api::{CordonRequest, Node};
use neap_spec::Name;

use crate::arguments::Format;
use crate::connection::Connection;
use crate::exit::Status;
use crate::terminal;

pub async fn cordon(node: &Name, cordoned: bool, drain: bool, format: Format) -> Result<Status> {
    let node: Node = Connection::open()?
        .client
        .post(&format!("nodes/{node}/cordon"), &CordonRequest { cordoned, drain })
        .await?;
    terminal::report(format, &node, |Node { name, .. }| match (cordoned, drain) {
        (false, _) => format!("node {name} takes tasks again\n"),
        (true, false) => format!("node {name} takes no new tasks\n"),
        (true, true) => format!("node {name} takes no new tasks, and those that it has are being evicted\n"),
    })
}
