//! Callers that never pause and never try again. Half of them POST, which the gateway may not repeat either.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const CALLERS: usize = 8;

/// Calls `url` as `host` while `changes` runs, and gives the different answers. A failure is one of them.
pub fn answers_during(url: &str, host: &str, changes: impl FnOnce()) -> BTreeSet<String> {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_done = &AtomicBool::new(false);
    let call = async |number: usize| {
        let (client, mut answers) =
            (neap_api::http_for("http:", None).unwrap().no_proxy().build().unwrap(), BTreeSet::new());
        while !is_done.load(Relaxed) {
            let request = if number.is_multiple_of(2) { client.get(url) } else { client.post(url) };
            let answer =
                async { request.header("host", host).send().await?.error_for_status()?.text().await };
            answers.insert(answer.await.unwrap_or_else(|error| format!("{error:?}")).trim().to_string());
        }
        answers
    };
    std::thread::scope(|scope| {
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let callers: Vec<_> =
            (0..CALLERS).map(|number| scope.spawn(move || runtime().block_on(call(number)))).collect();
        let done = Done(is_done);
        changes();
        drop(done);
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    })
}
