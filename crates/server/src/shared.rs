//! What all replicas must have in common: the workplace, the token and the keys. The first records its own in the
//! database, and one that has others is refused.

use anyhow::{Context, Result, ensure};
use neap_model::Snapshot;
use neap_spec::Settings;
use neap_store::{Coordinator, Epoch, Location, PostgresUrl, Store};

use crate::Home;
use crate::credentials::{Credentials, Fingerprints};
use crate::election::LEASE;
use crate::home::DatabaseNote;
use crate::workplace::Workplace;

const WORKPLACE: &str = "workplace";

pub(crate) struct Shared {
    pub workplace: Workplace,
    /// That of the workplace.
    pub home: Home,
    pub credentials: Credentials,
}

impl Shared {
    /// For a home that keeps its state in SQLite.
    pub fn alone(settings: &Settings, home: &Home) -> Result<Self> {
        Self::at(Workplace::own(settings, home)?, settings, home)
    }

    fn at(workplace: Workplace, settings: &Settings, own: &Home) -> Result<Self> {
        let home = workplace.home(own);
        Ok(Self { credentials: Credentials::load(settings, &home)?, home, workplace })
    }

    pub fn join(
        coordinator: &mut Coordinator,
        url: &PostgresUrl,
        settings: &Settings,
        home: &Home,
    ) -> Result<Self> {
        let (note, own) =
            (DatabaseNote { id: coordinator.id()?, url: url.to_string() }, Workplace::own(settings, home)?);
        home.expect_database(Some(&note))?;
        let recorded = match coordinator.fact(WORKPLACE)? {
            Some(recorded) => recorded,
            None => {
                // First, since other replicas look for it as soon as they hear of this home.
                home.note_database(&note)?;
                coordinator.propose(WORKPLACE, &serde_json::to_string(&own)?)?
            }
        };
        let recorded: Workplace =
            serde_json::from_str(&recorded).context("cannot read where this database's tasks run")?;
        let workplace = match recorded.admit(&own, &note.id) {
            Ok(()) => recorded,
            Err(_) if settings.replaces_shared => own,
            Err(refusal) => return Err(refusal),
        };
        let shared = Self::at(workplace, settings, home)?;
        if settings.replaces_shared {
            let epoch = coordinator
                .take(&format!("replacing, as process {} of {home}", std::process::id()), LEASE)?;
            let epoch = epoch.context("another replica leads; stop all of them before `--replace-shared`")?;
            shared.record(coordinator, epoch)?;
            coordinator.release(epoch)?;
        }
        shared.check(coordinator)?;
        home.note_database(&note)?;
        Ok(shared)
    }

    /// Begins each term, since they may have been changed while this replica followed.
    pub fn confirm(&self, coordinator: &mut Coordinator, epoch: Epoch) -> Result<()> {
        self.check(coordinator)?;
        self.record(coordinator, epoch)
    }

    pub fn facts(&self) -> Result<Vec<(&'static str, String)>> {
        let fingerprints = self.credentials.fingerprints().map(|each| (each.setting, each.current().into()));
        Ok(fingerprints.into_iter().chain([(WORKPLACE, serde_json::to_string(&self.workplace)?)]).collect())
    }

    fn check(&self, coordinator: &mut Coordinator) -> Result<()> {
        ensure!(
            coordinator.fact(WORKPLACE)? == Some(serde_json::to_string(&self.workplace)?),
            "the database's tasks run elsewhere since this replica started; start it again"
        );
        for own @ Fingerprints { setting, what, file, all } in self.credentials.fingerprints() {
            ensure!(
                all.contains(&coordinator.propose(setting, own.current())?),
                "the {what} in {} is not the one that this database's replicas share; give all of them the same `{setting}`. \
                 To change it, put the new one on a line above the old; if the old is lost, start once with `--replace-shared`",
                file.display()
            );
        }
        Ok(())
    }

    fn record(&self, coordinator: &mut Coordinator, epoch: Epoch) -> Result<()> {
        Ok(self.facts()?.iter().try_for_each(|(name, value)| coordinator.replace(epoch, name, value))?)
    }
}

/// A new database would give out the ids of the home's runs again, and stop their tasks as unknown. This is asked
/// before the database is touched, so that it is still empty for the move.
pub(crate) fn refuse_unmoved_state(home: &Home) -> Result<()> {
    if home.has_sqlite() && home.database_note()?.is_none() {
        ensure!(
            Store::open(&Location::Sqlite(home.database()?))?.load()? == Snapshot::default(),
            "{home} has state in SQLite; copy it into an empty database with `neap server move`, or set NEAP_HOME to another"
        );
    }
    Ok(())
}
