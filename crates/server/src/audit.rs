//! Writing the audit trail. A change is noted in its own turn, and so in its own commit.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use neap_core::{Applied, Rights};
use neap_model::AuditEntry;
use neap_spec::{Manifest, Name, QueuePath};

use crate::engine::Turn;
use crate::hub::lock;
use crate::{App, views};

/// For each user, and for all strangers together. Each costs a commit.
const REFUSALS_IN_A_MINUTE: u32 = 60;
const LONGEST_TEXT: usize = 500;

fn cut(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(LONGEST_TEXT)];
    format!("{kept}{}", if kept.len() < text.len() { "…" } else { "" })
}

impl Turn<'_> {
    /// Notes a change for the admins of `queue`, or with none, for the server's alone.
    pub fn audit(&mut self, rights: &Rights, action: &str, target: impl ToString, queue: Option<&QueuePath>) {
        self.audit_in_detail(rights, action, target, queue, "");
    }

    pub fn audit_in_detail(
        &mut self,
        rights: &Rights,
        action: &str,
        target: impl ToString,
        queue: Option<&QueuePath>,
        detail: &str,
    ) {
        self.core.audit(AuditEntry {
            at: self.now,
            user: Some(rights.user.name.clone()),
            action: action.into(),
            target: target.to_string(),
            queue: queue.cloned(),
            is_refused: false,
            detail: (!detail.is_empty()).then(|| cut(detail)),
        });
    }

    pub fn audit_applied(&mut self, rights: &Rights, applied: &Applied) {
        if !applied.is_change() {
            return;
        }
        let verb = if applied.before.is_some() { "update" } else { "create" };
        let (queue, detail) = match &applied.after {
            Manifest::Queue(queue) => {
                let blank = || Some(Manifest::Queue(neap_spec::Queue::named(queue.name.clone())));
                let view = views::applied(&Applied {
                    before: applied.before.clone().or_else(blank),
                    ..applied.clone()
                });
                (Some(queue.name.clone()), view.changes.join(", "))
            }
            other => (other.path().map(|path| path.queue), String::new()),
        };
        let action = format!("{verb} {}", applied.after.kind());
        self.audit_in_detail(rights, &action, applied.after.full_name(), queue.as_ref(), &detail);
    }
}

/// When each user's minute began, and how often they have been refused in it.
#[derive(Default)]
pub(crate) struct RefusalCounts(Mutex<HashMap<Option<Name>, (Instant, u32)>>);

impl RefusalCounts {
    fn count(&self, user: Option<Name>) -> u32 {
        let mut all = lock(&self.0);
        let (since, count) = all.entry(user).or_insert((Instant::now(), 0));
        if since.elapsed() > Duration::from_secs(60) {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        *count
    }
}

impl App {
    /// Not waited for, or the time of a 404 would tell a hidden thing from a missing one.
    pub(crate) fn audit_refusal(self: &Arc<Self>, mut entry: AuditEntry) {
        let count = self.refusals.count(entry.user.clone());
        if count > REFUSALS_IN_A_MINUTE {
            return;
        }
        let note = if count == REFUSALS_IN_A_MINUTE { " (no more are noted in this minute)" } else { "" };
        (entry.action, entry.target) = (cut(&entry.action), cut(&entry.target));
        entry.detail = entry.detail.map(|detail| cut(&detail) + note);
        let app = self.clone();
        let note = move |turn: &mut Turn| {
            turn.core.audit(entry);
            Ok(())
        };
        tokio::spawn(async move { app.engine.call(note).await });
    }
}
