//! JVMs that have warmed up and wait for one Spark task each.
//!
//! One is started for a kind of task that has just run, in room that nothing holds. The scheduler takes that room for
//! free, and a standby is stopped before any task that needs it starts. A task gets one only if it would have
//! started the very same JVM; only the variables that differ from one attempt to the next are set late.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use neap_model::{Account, AttemptId};
use neap_spec::{Cpu, Memory, Resources, RunId};
use tokio::time::Instant;

use crate::Places;
use crate::environment::Environment;
use crate::spark::Jvm;

/// Standbys are the keeper's tasks under this run, which no real run has.
pub const RUN: RunId = RunId(0);
/// How long after a task another like it is expected.
const LIFETIME: Duration = Duration::from_secs(600);
/// The placeholders that late variables are written over.
const LATE_VARIABLES: usize = 32;
const LATE_BYTES: usize = 512;
/// A warm-up keeps this many cores busy.
const WARMING: Cpu = Cpu::cores(2);

/// All that is fixed when a JVM starts.
#[derive(Debug, PartialEq)]
pub struct Recipe {
    pub jvm: Jvm,
    pub environment: Environment,
    /// The caller's, with its inode, since another may take its name. Otherwise it brings its own.
    pub directory: Option<(PathBuf, u64)>,
    pub umask: u32,
    pub account: Option<Account>,
    pub memory_limit: Option<Memory>,
    pub memory: Memory,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Warming,
    Ready,
    TakenBy(AttemptId),
    Stopping,
}

struct Standby {
    id: AttemptId,
    recipe: Arc<Recipe>,
    stage: Stage,
}

pub struct Standbys {
    most: usize,
    /// The kinds of task that have run lately, the latest last, each with when it is no longer expected.
    wishes: Vec<(Arc<Recipe>, Instant)>,
    /// Those whose standbys have died by themselves.
    failed: Vec<Arc<Recipe>>,
    all: Vec<Standby>,
    last_serial: u32,
}

/// How the machine stands.
pub struct Room {
    pub free: Resources,
    pub is_idle: bool,
}

/// Takes the late ones out of an environment, each as `NAME=VALUE`, and puts placeholders there.
pub fn take_late_variables(environment: &mut Environment, task: &Path) -> Vec<String> {
    let is_late = |name: &String, value: &mut String| {
        let varies =
            name.starts_with("NEAP_") || ["_", "OLDPWD", "SHLVL", "PYTHONPATH"].contains(&name.as_str());
        (varies || Path::new(value).starts_with(task)) && name.len() + value.len() < LATE_BYTES
    };
    let late = environment
        .extract_if(.., is_late)
        .take(LATE_VARIABLES)
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    environment
        .extend((0..LATE_VARIABLES).map(|number| (format!("NEAP_LATE_{number}"), "-".repeat(LATE_BYTES))));
    late
}

/// Removes the directories of standbys, but for those that a task's own directory came from: its JVM knew it
/// by that path, and may have written the path down.
pub fn sweep(home: &Places) {
    let entries = fs::read_dir(home.tasks()).into_iter().flatten().flatten();
    let serials = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(&format!("{RUN}-"))?.parse().ok());
    serials.for_each(|serial| tidy(home, AttemptId { run: RUN, serial }));
}

pub fn tidy(home: &Places, id: AttemptId) {
    if !(home.work(id).is_symlink() && home.work(id).exists()) {
        _ = home.remove_task(id);
    }
}

/// Makes a standby's working directory the task's, which must be empty.
pub fn hand_over_directory(standbys: &Path, tasks: &Path) -> io::Result<()> {
    fs::rename(standbys, tasks)?;
    std::os::unix::fs::symlink(tasks, standbys)
}

impl Standbys {
    pub fn new(most: usize) -> Self {
        Self { most, wishes: Vec::new(), failed: Vec::new(), all: Vec::new(), last_serial: 0 }
    }

    pub fn is_unused(&self) -> bool {
        self.wishes.is_empty() && self.all.is_empty()
    }

    /// Each that waits, with its memory and whether it has warmed up.
    pub fn waiting(&self) -> impl Iterator<Item = (Memory, bool)> {
        let waiting = self.all.iter().filter(|one| matches!(one.stage, Stage::Warming | Stage::Ready));
        waiting.map(|one| (one.recipe.memory, one.stage == Stage::Ready))
    }

    /// Notes that such a task runs, and gives it a standby if there is one, with whether that has warmed up.
    pub fn take(&mut self, recipe: Recipe, attempt: AttemptId) -> Option<(AttemptId, bool)> {
        if self.most == 0 || self.failed.iter().any(|other| **other == recipe) {
            return None;
        }
        let recipe = Arc::new(recipe);
        self.wishes.retain(|(other, _)| *other != recipe);
        self.wishes.push((recipe.clone(), Instant::now() + LIFETIME));
        self.wishes.drain(..self.wishes.len().saturating_sub(self.most));
        let standby = self
            .all
            .iter_mut()
            .find(|one| one.recipe == recipe && matches!(one.stage, Stage::Warming | Stage::Ready))?;
        Some((standby.id, std::mem::replace(&mut standby.stage, Stage::TakenBy(attempt)) == Stage::Ready))
    }

    /// The keeper has been told to give it to its task, or has it no more.
    pub fn forget(&mut self, id: AttemptId, has_ended: bool) {
        let Some(position) = self.all.iter().position(|one| one.id == id) else { return };
        let standby = self.all.remove(position);
        if has_ended && standby.stage != Stage::Stopping {
            tracing::warn!("a standby for Spark ended by itself; tasks like that start cold from now on");
            self.wishes.retain(|(recipe, _)| *recipe != standby.recipe);
            self.failed.push(standby.recipe);
        }
    }

    pub fn forget_all(&mut self) {
        self.all.clear();
    }

    pub fn has(&self, id: AttemptId) -> bool {
        self.all.iter().any(|one| one.id == id)
    }

    /// Those that must go: for want of room, since nobody expects their task, or since it will not claim them after all.
    pub fn cull(
        &mut self,
        room: &Room,
        is_preparing: impl Fn(AttemptId) -> bool,
        is_ready: impl Fn(AttemptId) -> bool,
    ) -> Vec<AttemptId> {
        self.wishes.retain(|(_, until)| *until > Instant::now());
        let (mut memory, mut stopped) = (room.free.memory.0, Vec::new());
        for standby in self.all.iter_mut().rev() {
            if standby.stage == Stage::Warming && is_ready(standby.id) {
                standby.stage = Stage::Ready;
            }
            let is_wanted = standby.recipe.memory.0 <= memory
                && self.wishes.iter().any(|(recipe, _)| *recipe == standby.recipe);
            let stays = match standby.stage {
                Stage::Stopping => continue,
                Stage::TakenBy(attempt) => is_preparing(attempt),
                Stage::Warming => is_wanted && (room.is_idle || room.free.cpu >= Cpu::cores(1)),
                Stage::Ready => is_wanted,
            };
            if stays {
                memory = memory.saturating_sub(standby.recipe.memory.0);
            } else {
                standby.stage = Stage::Stopping;
                stopped.push(standby.id);
            }
        }
        stopped
    }

    fn missing(&self, room: &Room) -> Option<&Arc<Recipe>> {
        let has_cores = (room.is_idle || room.free.cpu >= WARMING)
            && self.all.iter().all(|one| one.stage == Stage::Ready);
        let memory = room.free.memory.0.saturating_sub(self.all.iter().map(|one| one.recipe.memory.0).sum());
        let mut wished = self.wishes.iter().rev().map(|(recipe, _)| recipe).filter(|_| has_cores);
        wished.find(|recipe| recipe.memory.0 <= memory && self.all.iter().all(|one| one.recipe != **recipe))
    }

    /// One to start now. They warm up one at a time.
    pub fn add(&mut self, room: &Room, home: &Places) -> Option<(AttemptId, Arc<Recipe>)> {
        let recipe = self.missing(room)?.clone();
        let mut ids = (self.last_serial + 1..).map(|serial| AttemptId { run: RUN, serial });
        let id = ids.find(|id| fs::symlink_metadata(home.task(*id)).is_err())?;
        self.last_serial = id.serial;
        self.all.push(Standby { id, recipe: recipe.clone(), stage: Stage::Warming });
        Some((id, recipe))
    }

    /// When to look again, if nothing happens first. A start waits for a pause, since a workflow's next step may follow at once.
    pub fn next_look(&self, room: &Room) -> Option<Instant> {
        let is_unsettled =
            self.missing(room).is_some() || self.all.iter().any(|one| one.stage == Stage::Warming);
        let soon = is_unsettled.then(|| Instant::now() + Duration::from_millis(100));
        soon.or(self.wishes.first().map(|(_, until)| *until))
    }
}
