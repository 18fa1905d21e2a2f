//! What the states of YARN and Standalone come to.

use crate::link::Reply;

/// The exit code, once the application has ended. `told` is the one that the driver has said it has.
pub fn exit_code(status: &Reply, told: Option<u8>) -> Option<u8> {
    let in_diagnostics = || {
        let (_, rest) = status.message.as_deref()?.split_once("User application exited with status ")?;
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    };
    match status.state.as_str() {
        // YARN's `FINISHED` is given as its final status, so this one is Standalone's.
        "SUCCEEDED" | "FINISHED" => Some(0),
        "FAILED" | "KILLED" | "ERROR" | "ENDED" | "UNDEFINED" | "FORGOTTEN" => {
            Some(told.or_else(in_diagnostics).filter(|code| *code != 0).unwrap_or(1))
        }
        _ => None,
    }
}
