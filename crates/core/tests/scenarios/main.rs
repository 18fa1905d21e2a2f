//! The core's behaviour, as stories.

mod laws;
mod queues;
mod rig;
mod runs;
mod tenants;
