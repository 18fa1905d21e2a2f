//! The core's behaviour, as stories.

mod flow;
mod gangs;
mod laws;
mod placement;
mod pods;
mod queues;
mod recovery;
mod rig;
mod runs;
mod schedules;
mod services;
mod sharing;
mod spark;
mod tenants;
