//! What goes over the wire, and a client that speaks it. These types are a promise to users' programs.

mod client;
mod events;
mod exec;
mod objects;
mod requests;
mod schedules;
mod services;
mod tenancy;
mod transcript;

pub use client::{Client, Error, Events, http_for, outlasting_failover};
pub use events::{Event, Output};
pub use exec::{EXEC_PROTOCOL, ExecInput, ExecRequest, ExecSession, Frame, TerminalSize};
pub use neap_tls::crypto;
pub use objects::{
    Action, Applied, Attempt, Cluster, Definition, Failure, Finding, Holder, Info, Leader, Link, Node, Pool,
    Preview, PreviewStep, Queue, Reason, Replica, Run, Standby, Step, Trigger, Why,
};
pub use requests::{
    ApplyRequest, CordonRequest, Detail, Document, RunQuery, StopRequest, Submission, WatchQuery,
};
pub use reqwest::Url;
pub use schedules::{
    ApproveRequest, BackfillRequest, DiffQuery, Filled, Filling, Mark, MarkRequest, Notification,
    PauseRequest, RetryRequest, RollbackRequest, Version,
};
pub use services::{
    Admission, DeleteServiceQuery, Door, GatewayStatus, Member, MemberState, RolloutFailure, Route,
    RouteUpdate, ScaleRequest, Service, ServiceQuery, ServiceRequest, Target, TargetGroup, Visitor,
};
pub use tenancy::{AuditEntry, AuditQuery, Me, Secret, Token, TokenRequest, User};
pub use transcript::{Layout, Piece, Transcript};
