//! The stated limits. `docs/manifests.md` lists them; input beyond one is refused before any work is done.

pub const FILE_BYTES: usize = 16 << 20;
pub const NESTING: usize = 32;
/// Values in one file, counting each use of an anchor in full.
pub const VALUES: usize = 2_000_000;
/// Text in one file, counting each use of an anchor in full.
pub const EXPANDED_BYTES: usize = 64 << 20;
/// In one backfill, in one wait for another workflow, and in one answer of `neap schedule`.
pub const DUE_TIMES: usize = 10_000;
pub const CRON_BYTES: usize = 1000;
pub const LOCKS: usize = 16;
pub const RECEIVERS: usize = 16;
/// How deep workflows may run one another, and how many runs may come of one.
pub const CALL_DEPTH: usize = 8;
pub const CALLED_RUNS: u32 = 10_000;
/// Of the `values` of all of a run's tasks.
pub const VALUE_BYTES_IN_RUN: usize = 16 << 20;
/// Of one service. A stateful one lists all of its instances to each.
pub const INSTANCES: u32 = 10_000;
pub const STATEFUL_INSTANCES: u32 = 256;
pub const STEPS: usize = 100_000;
/// The `count`s of all steps of a run, added up.
pub const TASKS_IN_RUN: u32 = 1_000_000;
/// The members that one gang needs to start.
pub const GANG: u32 = 10_000;
pub const GANG_STEPS: usize = 32;
/// Kinds, such as `gpu`, in a whole cluster.
pub const NAMED_RESOURCES: usize = 5;
/// How often one entry of a trace may repeat.
pub const ARRIVALS: u32 = 1_000_000;
pub const PLACEMENT_RULES: usize = 64;
pub const PRIORITY: i32 = 1_000_000;
pub const RETRIES: u32 = 10_000;
pub const NAME_CHARS: usize = 128;
pub const QUEUE_DEPTH: usize = 16;
/// Linux refuses a single argument or variable of 128 KiB.
pub const ARGUMENT_BYTES: usize = 127 << 10;
/// Linux refuses about 2 MiB of arguments and environment together.
pub const COMMAND_BYTES: usize = 1 << 20;
pub const UPLOADED_FILES: usize = 100_000;
pub const UPLOAD_BYTES: u64 = 16 << 30;
pub const SECRET_BYTES: usize = 64 << 10;
/// Each is looked for in all of the task's output.
pub const SECRETS_IN_TASK: usize = 64;
pub const SECRET_BYTES_IN_TASK: usize = 256 << 10;
/// In one request, unless it is a server admin's: the loop serves nobody else while it judges them.
pub const MANIFESTS_AT_ONCE: usize = 1000;
/// More problems than this in one reply help nobody, and each costs a search for a near spelling.
pub const PROBLEMS: usize = 100;
/// Of each kind: volumes, ports, sidecars, labels and annotations.
pub const POD_PARTS: usize = 32;
/// Of all of one task's `values`.
pub const VALUE_BYTES: usize = 64 << 10;
/// What one archive may unpack to: this many times its own size, but within the next two.
pub const UNPACKED_RATIO: u64 = 200;
pub const UNPACKED_BYTES_OF_ANY: u64 = 1 << 30;
pub const UNPACKED_BYTES: u64 = 64 << 30;
pub const ARCHIVE_ENTRIES: u64 = 500_000;
pub const ARCHIVE_DEPTH: usize = 128;
pub const UNPACKED_CACHE_BYTES: u64 = 16 << 30;
