//! Services, and what the server and its gateways tell each other of them.

use std::net::SocketAddr;

use indexmap::IndexMap;
use neap_spec::{FullPath, Manifest, Name, QueuePath, RunId, ServiceState, Time};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = ServiceStatus)]
pub struct Service {
    pub name: Name,
    pub queue: QueuePath,
    pub state: ServiceState,
    /// How many it is to have. One that is `idle` has them once it is called.
    pub instances: u32,
    pub ready: u32,
    /// Those of the ready ones that are of its latest version.
    pub upgraded: u32,
    /// `host:port` of the first port of each that is ready.
    #[schema(value_type = Vec<String>)]
    pub endpoints: Vec<SocketAddr>,
    /// Its name at the gateway, if it has an HTTP port.
    pub host: Option<String>,
    pub public: bool,
    /// Null once it is deleted.
    pub version: Option<u32>,
    /// The run whose attempts are the instances of its latest version.
    pub run: Option<RunId>,
    /// Why it lacks an instance. Left out of events.
    pub waiting: Option<String>,
    /// Of its latest rollout.
    pub failure: Option<RolloutFailure>,
    /// What its latest rollout had to do about a lost node.
    pub note: Option<String>,
    /// Like `manifest`, only where one service is asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub members: Option<Vec<Member>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Box<Manifest>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RolloutFailure {
    pub version: u32,
    pub cause: String,
    /// That of the version which failed.
    pub run: Option<RunId>,
    /// The version that was brought back, as a new one.
    pub rolled_back_to: Option<u32>,
}

/// One instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Member {
    pub index: u32,
    pub state: MemberState,
    /// The one that first had what it runs.
    pub version: u32,
    pub run: RunId,
    /// From 1, within its run.
    pub attempt: u32,
    pub node: Name,
    pub pid: Option<u32>,
    pub pod: Option<String>,
    /// By the names of its ports, once it has been ready.
    #[schema(value_type = IndexMap<String, String>)]
    pub endpoints: IndexMap<String, SocketAddr>,
    /// Its folder, on one machine.
    pub volume: Option<String>,
    pub started_at: Option<Time>,
    /// What its latest check said, if that failed.
    pub trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    Starting,
    Ready,
    Unready,
    Draining,
    Stopping,
}

impl std::fmt::Display for MemberState {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ServiceQuery {
    /// This queue and those beneath it.
    pub queue: Option<QueuePath>,
    /// Only those whose path comes after this one.
    pub after: Option<FullPath>,
    /// From 1 to 1,000; 100 by default.
    pub limit: Option<usize>,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DeleteServiceQuery {
    /// Deletes the volumes too.
    pub data: bool,
}

/// It has one of `name` and `tree`.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ScaleRequest {
    pub name: Option<String>,
    /// Every service in this queue or beneath it.
    pub tree: Option<QueuePath>,
    /// Null is what the manifest says.
    pub instances: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ServiceRequest {
    pub name: String,
}

/// As Prometheus' HTTP discovery has it.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct TargetGroup {
    pub targets: Vec<String>,
    pub labels: IndexMap<String, String>,
}

/// One that has no doors is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Route {
    pub service: FullPath,
    pub is_public: bool,
    /// The server must hear that it is called.
    pub is_on_demand: bool,
    /// It is to have an instance, so a caller may wait for one.
    pub is_expected: bool,
    pub doors: Vec<Door>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Door {
    /// A host name without the domain, or `:PORT`.
    pub key: String,
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Target {
    /// Its attempt's id.
    pub instance: String,
    #[schema(value_type = String)]
    pub address: SocketAddr,
    pub is_http2: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GatewayStatus {
    /// Its own choice, for as long as it runs.
    pub id: String,
    /// Of the last update that it has acted on.
    pub revision: Option<String>,
    /// The instances that are no longer in its routes, and still have callers.
    pub busy: Vec<String>,
    /// The services on demand that are being called.
    pub used: Vec<FullPath>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RouteUpdate {
    pub revision: String,
    pub domain: String,
    /// There are no routes but these.
    pub is_whole: bool,
    pub routes: Vec<Route>,
}

/// A gateway asks whether a caller may reach a service. It has one of `token`, `pass` and `ticket`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Visitor {
    pub service: FullPath,
    pub token: Option<String>,
    pub pass: Option<String>,
    pub ticket: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Admission {
    /// For a ticket.
    pub pass: Option<String>,
}
