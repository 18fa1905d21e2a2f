//! What the streams carry.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use neap_spec::{Name, Progress, RunId, State, Stream, Time};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Action, Attempt, Run, Service};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Event {
    /// A run has changed. The first event of a watch is this, with all of the run's steps.
    Run {
        run: Box<Run>,
    },
    Step {
        run: RunId,
        step: Name,
        state: State,
        /// Of its tasks, if it has an `each` whose items are known.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        count: Option<u32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<String>,
    },
    Attempt {
        run: RunId,
        attempt: Box<Attempt>,
    },
    /// How a service stands, or where its instances are, has changed.
    Service {
        service: Box<Service>,
    },
    /// A queue or a definition has changed, or a run was deleted.
    Changed {
        kind: String,
        name: String,
        action: Action,
    },
    /// Events were missed: list again whatever you keep.
    Reset,
    /// Only in a watch.
    Preparing {
        serial: u32,
        progress: Progress,
    },
    /// Only in a watch: why none of the run's tasks is running.
    Waiting {
        reason: String,
    },
    /// Only in a watch.
    Output(Output),
}

/// Bytes as a task wrote them, which need not be whole lines.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Output {
    pub serial: u32,
    pub step: Name,
    pub index: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub executor: Option<String>,
    pub stream: Stream,
    pub time: Time,
    /// Grows through an attempt's log. After reconnecting, skip what is not beyond the last that you saw.
    pub position: u64,
    /// The bytes if they are UTF-8; otherwise they are in `base64`.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
}

impl Output {
    pub fn new(attempt: &Attempt, stream: Stream, time: Time, position: u64, bytes: Vec<u8>) -> Self {
        let (text, base64) = match String::from_utf8(bytes) {
            Ok(text) => (Some(text), None),
            Err(error) => (None, Some(STANDARD.encode(error.as_bytes()))),
        };
        Self {
            serial: attempt.serial,
            step: attempt.step.clone(),
            index: attempt.index,
            executor: attempt.executor.clone(),
            stream,
            time,
            position,
            text,
            base64,
        }
    }

    pub fn take_bytes(&mut self) -> Vec<u8> {
        let decoded = || STANDARD.decode(self.base64.take()?).ok();
        self.text.take().map(String::into_bytes).or_else(decoded).unwrap_or_default()
    }
}
