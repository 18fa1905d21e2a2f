//! The core's behaviour, as stories.

mod gangs;
mod laws;
mod placement;
mod pods;
mod queues;
mod rig;
mod runs;
mod sharing;
mod spark;
mod tenants;
