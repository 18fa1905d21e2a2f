//! The routes as this gateway has them. Whoever calls an instance holds its `Backend`, so counting those tells how busy it is.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use std::time::Duration;

use neap_api::{GatewayStatus, RouteUpdate};
use neap_spec::FullPath;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::backend::Backend;

/// For an instance that is being restarted, and for one that starts on demand.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_ON_DEMAND: Duration = Duration::from_secs(120);
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// Nothing that is done under these locks can leave the data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// What one host name or port leads to.
pub(crate) struct Site {
    key: String,
    pub service: FullPath,
    pub is_public: bool,
    is_on_demand: bool,
    is_expected: bool,
    backends: Vec<Arc<Backend>>,
    turn: AtomicUsize,
    is_used: AtomicBool,
}

#[derive(Default)]
struct Routes {
    sites: HashMap<String, Arc<Site>>,
    keys: HashMap<FullPath, Vec<String>>,
    /// With a dot before it.
    domain: String,
}

#[derive(Default)]
pub(crate) struct Table {
    routes: RwLock<Routes>,
    pub revision: watch::Sender<Option<String>>,
    leaving: Mutex<Vec<Arc<Backend>>>,
    /// The keys of the sites on demand that the server is being told of.
    called: Mutex<HashSet<String>>,
    pub has_news: Notify,
}

fn callers(backend: &Arc<Backend>) -> usize {
    Arc::strong_count(backend) - 1
}

impl Site {
    /// The less busy of two.
    fn choose(&self, failed: &[Arc<Backend>]) -> Option<Arc<Backend>> {
        let (before, after) =
            self.backends.split_at(self.turn.fetch_add(1, Relaxed).checked_rem(self.backends.len())?);
        let untried = after
            .iter()
            .chain(before)
            .filter(|backend| !failed.iter().any(|other| Arc::ptr_eq(other, backend)));
        untried.take(2).min_by_key(|backend| callers(backend)).cloned()
    }
}

/// One caller's way to an instance that takes it.
pub(crate) struct Search<'a> {
    table: &'a Table,
    site: Option<Arc<Site>>,
    key: &'a str,
    pub failed: Vec<Arc<Backend>>,
    deadline: Option<Instant>,
}

impl Search<'_> {
    /// It waits a while if there is none. It keeps no `Site`, which would keep all of its instances busy.
    pub async fn next(&mut self) -> Option<Arc<Backend>> {
        loop {
            let site = self.site.take().or_else(|| self.table.site(self.key))?;
            if site.is_on_demand
                && !site.is_used.swap(true, Relaxed)
                && lock(&self.table.called).insert(site.key.clone())
            {
                self.table.has_news.notify_one();
            }
            if let found @ Some(_) = site.choose(&self.failed) {
                return found;
            }
            let patience = if site.is_on_demand { PATIENCE_ON_DEMAND } else { PATIENCE };
            if !site.is_expected
                || *self.deadline.get_or_insert_with(|| Instant::now() + patience) <= Instant::now()
            {
                return None;
            }
            drop(site);
            self.failed.clear();
            _ = tokio::time::timeout(BETWEEN_TRIES, self.table.revision.subscribe().changed()).await;
        }
    }
}

impl Table {
    fn routes(&self) -> std::sync::RwLockReadGuard<'_, Routes> {
        self.routes.read().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn site(&self, key: &str) -> Option<Arc<Site>> {
        self.routes().sites.get(key).cloned()
    }

    /// A host's name without the domain and the port, and the service that has it.
    pub fn find<'h>(&self, host: &'h str) -> Option<(&'h str, Option<Arc<Site>>)> {
        let routes = Some(self.routes()).filter(|routes| !routes.domain.is_empty())?;
        let name = host.split(':').next()?.trim_end_matches('.').strip_suffix(&routes.domain)?;
        Some((name, routes.sites.get(name).cloned()))
    }

    pub fn search<'a>(&'a self, key: &'a str, site: Option<Arc<Site>>) -> Search<'a> {
        Search { table: self, site, key, failed: Vec::new(), deadline: None }
    }

    /// `ports` are those that are to be listened on.
    pub fn update(&self, update: RouteUpdate, ports: &mut BTreeSet<u16>) {
        let mut routes = self.routes.write().unwrap_or_else(|poisoned| poisoned.into_inner());
        let Routes { sites, keys, domain } = &mut *routes;
        *domain = format!(".{}", update.domain.to_lowercase());
        let port = |key: &str| key.strip_prefix(':')?.parse::<u16>().ok();
        let outdated: Vec<_> = match update.is_whole {
            true => keys.drain().flat_map(|(_, keys)| keys).collect(),
            false => update.routes.iter().filter_map(|route| keys.remove(&route.service)).flatten().collect(),
        };
        outdated.iter().filter_map(|key| port(key)).for_each(|port| _ = ports.remove(&port));
        let old = outdated.iter().filter_map(|key| sites.remove(key)).flat_map(|site| site.backends.clone());
        let mut old: HashMap<_, Vec<_>> = old.fold(HashMap::new(), |mut old, backend| {
            old.entry((backend.target.instance.clone(), backend.target.address)).or_default().push(backend);
            old
        });
        for route in update.routes.into_iter().filter(|route| !route.doors.is_empty()) {
            keys.insert(route.service.clone(), route.doors.iter().map(|door| door.key.clone()).collect());
            for door in route.doors {
                let backend = |target: neap_api::Target| {
                    old.get_mut(&(target.instance.clone(), target.address))
                        .and_then(Vec::pop)
                        .unwrap_or_else(|| Backend::new(target).into())
                };
                let site = Site {
                    key: door.key.clone(),
                    service: route.service.clone(),
                    is_public: route.is_public,
                    is_on_demand: route.is_on_demand,
                    is_expected: route.is_expected,
                    backends: door.targets.into_iter().map(backend).collect(),
                    turn: AtomicUsize::new(0),
                    is_used: AtomicBool::new(false),
                };
                ports.extend(port(&door.key));
                sites.insert(door.key, site.into());
            }
        }
        drop(routes);
        lock(&self.leaving).extend(old.into_values().flatten());
        self.revision.send_replace(Some(update.revision));
    }

    pub fn status(&self, id: &str) -> GatewayStatus {
        let (mut leaving, mut used) = (lock(&self.leaving), Vec::new());
        leaving.retain(|backend| callers(backend) > 0);
        lock(&self.called).retain(|key| {
            let Some(site) = self.site(key) else { return false };
            used.push(site.service.clone());
            site.is_used.swap(false, Relaxed) || site.backends.iter().any(|backend| callers(backend) > 0)
        });
        let busy = leaving.iter().map(|backend| backend.target.instance.clone()).collect();
        GatewayStatus { id: id.into(), revision: self.revision.borrow().clone(), busy, used }
    }
}
