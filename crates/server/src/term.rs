//! One stretch of leading: the loop, its runner, and the routes around them. A server without replicas has just one.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use neap_blobs::Blobs;
use neap_gateway::Gateway;
use neap_local::Places;
use neap_store::Store;

use crate::engine::Engine;
use crate::hub::Hub;
use crate::machine::Machine;
use crate::notify::Notifier;
use crate::readers::Readers;
use crate::tenure::Tenure;
use crate::vault::Vault;
use crate::workplace::{Supplies, tenant_directory};
use crate::{App, Server, archive, attachments, discovery, retention, routes, sites};

pub(crate) struct Term {
    pub tenure: Arc<Tenure>,
    pub api: Router,
    pub gateway: Arc<Gateway<sites::Sites>>,
    app: Arc<App>,
}

impl Term {
    /// Loads the state, and has the runner adopt what runs. It blocks, within the server's runtime.
    pub fn begin(server: &Server, store: Store, tenure: Arc<Tenure>) -> Result<Self> {
        let Server { settings, location, shared, .. } = server;
        let (home, vault, hub) =
            (shared.home.clone(), shared.credentials.vault.clone(), Arc::new(Hub::default()));
        let blobs = Blobs::open(&home.blobs(), server.bucket.clone()).context("cannot open the uploads")?;
        let secrets = secrets(hub.clone(), vault.clone());
        let supplies = Supplies {
            settings,
            home: &home,
            blobs: blobs.clone(),
            secrets,
            key: shared.credentials.vault.derive("couriers"),
            tenure: tenure.clone(),
        };
        let (runner, inspector) = shared.workplace.runner(supplies)?;
        let machine = Machine {
            accounts: Arc::default(),
            can_mail: server.mailer.is_some(),
            places: Places { home: home.path().into() },
            tenant_places: Places { home: tenant_directory(settings, &home)? },
        };
        let app = Arc::new(App {
            info: server.info.clone(),
            owners_token: shared.credentials.owners_token.clone(),
            queue_rules: settings.queue_rules.clone().into(),
            accounts: machine.accounts.clone(),
            vault,
            refusals: Default::default(),
            large_bodies: Default::default(),
            engine: Engine::start(store, runner, hub.clone(), tenure.clone(), machine)?,
            readers: Readers::new(location.clone()),
            runner: inspector,
            attachments: Default::default(),
            domain: settings.domain.clone().unwrap_or("localhost".into()),
            hub,
            blobs,
            places: Places { home: home.path().into() },
            clearing: Default::default(),
            stopping: server.stopping.child_token(),
        });
        let sites = sites::Sites { app: app.clone(), known: Default::default() };
        let gateway = Gateway::new(sites, server.holder.certificate.is_some());
        let (its_app, its_gateway, address) = (app.clone(), gateway.clone(), server.gateway_address);
        let (retention, mailer) = (settings.retention.unwrap_or_default(), server.mailer.clone());
        let chores = async move {
            tokio::join!(
                archive::keep_archiving(its_app.clone()),
                retention::keep_clearing(its_app.clone(), retention),
                retention::keep_forgetting(its_app.clone()),
                discovery::keep_draining(its_app.clone()),
                Notifier::run(its_app, mailer),
                its_gateway.follow("own", address),
            )
        };
        tokio::spawn(app.stopping.clone().run_until_cancelled_owned(chores));
        tokio::spawn(attachments::expect_clients(app.clone()));
        Ok(Self { tenure, api: routes::router(app.clone()), gateway, app })
    }

    /// Ends the streams, and lets the runner pass on the orders that it has, if the tenure still holds.
    pub async fn end(&self) {
        self.app.stopping.cancel();
        self.app.engine.stop().await;
    }
}

fn secrets(hub: Arc<Hub>, vault: Arc<Vault>) -> neap_local::Secrets {
    Box::new(move |path| {
        vault
            .open(hub.policy().secrets.get(path).with_context(|| format!("the secret `{path}` was deleted"))?)
    })
}
