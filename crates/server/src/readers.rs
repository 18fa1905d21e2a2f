//! Connections for reading, so that lists and history never wait for the loop, nor it for them.

use std::sync::{Arc, Mutex};

use neap_store::{Location, Store};
use tokio::sync::Semaphore;

use crate::failure::Result;

const CONNECTIONS: usize = 8;

pub(crate) struct Readers {
    location: Location,
    idle: Arc<Mutex<Vec<Store>>>,
    turns: Semaphore,
}

impl Readers {
    pub fn new(location: Location) -> Self {
        Self { location, idle: Arc::default(), turns: Semaphore::new(CONNECTIONS) }
    }

    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Store) -> neap_store::Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.turns.acquire().await;
        let (idle, location) = (self.idle.clone(), self.location.clone());
        let job = move || {
            let spare = idle.lock().ok().and_then(|mut idle| idle.pop());
            let mut store = spare.map_or_else(|| Store::connect(&location), Ok)?;
            let value = read(&mut store)?;
            _ = idle.lock().map(|mut idle| idle.push(store));
            Ok(value)
        };
        tokio::task::spawn_blocking(job).await?
    }
}
