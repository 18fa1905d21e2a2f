//! Every way that a request is refused, as a status and a JSON body.

use axum::extract::rejection::{BytesRejection, PathRejection, QueryRejection};
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use neap_core::Refusal;
use neap_spec::{Problem, QueuePath, RunId};

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub status: StatusCode,
    pub body: neap_api::Failure,
    pub denial: Option<Denial>,
    /// It is worth trying again in a moment.
    pub is_passing: bool,
}

/// Marks a refusal for want of rights, for the audit trail. The caller never sees it.
#[derive(Clone, Debug)]
pub(crate) struct Denial {
    pub reason: String,
    pub queue: Option<QueuePath>,
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(status: StatusCode, error: impl ToString) -> Self {
        Self {
            status,
            body: neap_api::Failure { error: error.to_string(), problems: Vec::new() },
            denial: None,
            is_passing: false,
        }
    }

    pub fn bad_request(error: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }

    pub fn not_found(error: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }

    pub fn no_run(id: RunId) -> Self {
        Self::not_found(format!("there is no run {id}; see `neap get runs`"))
    }

    pub fn unavailable(error: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }

    /// By a change of leader, or the like. What was asked may or may not have been done.
    pub fn interrupted(error: impl ToString) -> Self {
        Self { is_passing: true, ..Self::unavailable(error) }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let again = self.is_passing.then_some([(RETRY_AFTER, "1")]);
        (self.status, again, self.denial.map(Extension), Json(self.body)).into_response()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let error = refusal.to_string();
        let mut denial = None;
        let mut deny = |status, queue| {
            denial = Some(Denial { reason: error.clone(), queue });
            (status, Vec::new())
        };
        let (status, problems) = match refusal {
            Refusal::Invalid(problems) => (StatusCode::UNPROCESSABLE_ENTITY, problems),
            Refusal::NotFound(_) => (StatusCode::NOT_FOUND, Vec::new()),
            Refusal::Conflict(_) => (StatusCode::CONFLICT, Vec::new()),
            Refusal::Unauthenticated(_) => deny(StatusCode::UNAUTHORIZED, None),
            Refusal::Forbidden { queue, .. } => deny(StatusCode::FORBIDDEN, queue),
        };
        Self { status, body: neap_api::Failure { error, problems }, denial, is_passing: false }
    }
}

impl From<Vec<Problem>> for Failure {
    fn from(problems: Vec<Problem>) -> Self {
        Refusal::Invalid(problems).into()
    }
}

impl From<neap_store::Error> for Failure {
    fn from(error: neap_store::Error) -> Self {
        Self {
            is_passing: error.is_passing(),
            ..Self::unavailable(format!("the server cannot use its database: {error}"))
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::unavailable(format!("the server cannot use its files: {error}"))
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::unavailable(error)
    }
}

macro_rules! from_rejections {
    ($($rejection:ty),*) => {$(
        impl From<$rejection> for Failure {
            fn from(rejection: $rejection) -> Self {
                Self::new(rejection.status(), rejection.body_text())
            }
        }
    )*};
}
from_rejections!(BytesRejection, PathRejection, QueryRejection);
