//! What is stored, and what the core and the runners say to each other. Data only.
//!
//! The records are a promise: what a released version stored must open in every later one. A new
//! field needs a default, and any other change needs a migration in `neap-store`.

mod changes;
mod records;
mod runner;
mod service;
mod tenancy;

pub use changes::{Changes, RunHistory, Snapshot};
pub use records::{
    Attempt, AttemptId, Booking, Called, Cleared, Cursor, Definition, Devices, Ending, Executor, Notice,
    Origin, Phase, Plan, PodId, Run, Set, SparkPlan, Start, StepRecord, Stop, StoredRuntime,
};
pub use runner::{
    Applicant, ApplicantKind, Health, Input, KUBE_SCHEDULER, Launch, Node, Order, PODS, Program, Report,
    Session, SparkLaunch, Wanted, Wish,
};
pub use service::{DATA, Fallback, Instance, Removal, Rollout, RolloutFailure, ServiceRecord};
pub use tenancy::{Account, AuditEntry, Identity, Sealed, Secret, Tenancy, TenancyChanges, Token, User};
