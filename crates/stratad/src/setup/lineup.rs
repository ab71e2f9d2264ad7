//! All the models that one reading of the settings serves.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;

use strata_core::hub::inventory;
use tokio::task::spawn_blocking;

use super::Setup;
use crate::config::{self, Config, Settings};
use crate::progress::Meter;

#[derive(Clone)]
pub struct Lineup {
    command_line: Arc<[OsString]>,
    /// The server's own.
    pub settings: Arc<Settings>,
    /// Those that the settings name, and then the cached ones.
    pub setups: Vec<Arc<Setup>>,
    named: usize,
    /// The one that takes any name.
    pub default: Option<usize>,
}

impl Lineup {
    pub fn read(command_line: Arc<[OsString]>) -> Result<Self, String> {
        Self::after(command_line, &[], None)
    }

    /// The next lineup, with the models that are in use checked. A switch lasts until the configured model changes.
    pub async fn reread(self, switch: Option<String>, address: SocketAddr) -> Result<Self, String> {
        let Self { command_line, setups, .. } = self.clone();
        let next = spawn_blocking(move || Self::after(command_line, &setups, switch));
        let next = next.await.map_err(|error| error.to_string())??;
        next.settings.check_exposure(address)?;
        let old = &self.settings;
        let new = &next.settings;
        if (&old.host, old.port, &old.socket, old.lazy) != (&new.host, new.port, &new.socket, new.lazy) {
            tracing::warn!("host, port, socket and lazy change only when stratad is restarted");
        }
        // Checking all of several could download them all.
        for (index, setup) in next.setups.iter().enumerate() {
            let is_known = self.setups.iter().any(|old| setup.replaces(old) && old.known_model().is_some());
            if is_known || next.default == Some(index) {
                setup.refresh_model().await.map_err(|problem| setup.settings.label() + &problem)?;
            }
        }
        Ok(next)
    }

    /// The same settings, with the models that are cached now.
    pub async fn rescan(mut self) -> Result<Self, String> {
        let cached = self.setups.split_off(self.named);
        let known = move |new: &Setup| {
            cached.iter().find(|old| new.replaces(old) && old.settings.model == new.settings.model).cloned()
        };
        spawn_blocking(move || self.complete(known)).await.map_err(|error| error.to_string())?
    }

    fn after(command_line: Arc<[OsString]>, earlier: &[Arc<Setup>], switch: Option<String>) -> Result<Self, String> {
        let Config { top, models } = config::load(&command_line)?;
        let mut setups = Vec::new();
        for settings in models {
            let mut setup = Setup::new(settings, Meter::default());
            if let Some(old) = earlier.iter().find(|old| setup.replaces(old)) {
                setup.meter = old.meter.clone();
                let kept = (setup.configured_model == old.configured_model).then(|| old.settings.model.clone());
                let model =
                    switch.as_deref().map(strata_core::hub::spelling::in_full).or(kept).filter(|_| !top.has_several);
                if let Some(model) = model.filter(|model| *model != setup.settings.model) {
                    setup.settings.switch_to(model);
                }
            }
            setups.push(Arc::new(setup));
        }
        Self { command_line, settings: top.into(), named: setups.len(), setups, default: None }.complete(|_| None)
    }

    /// Adds the cached models, and finds the default. `known` gives a setup that need not be read again.
    fn complete(mut self, known: impl Fn(&Setup) -> Option<Arc<Setup>>) -> Result<Self, String> {
        let mut cached = Vec::new();
        if self.settings.serve_cached {
            cached = inventory::list().map_err(|error| format!("--serve-cached: {error}"))?;
        }
        for entry in cached {
            let Some(path) = entry.path.filter(|_| self.position(&entry.name).is_none()) else { continue };
            let mut settings = Settings::clone(&self.settings);
            settings.switch_to(path.to_string_lossy().into());
            settings.model_name = Some(entry.name);
            let setup = Setup::new(settings, Meter::default());
            // Other programs share the cache.
            let runnable = known(&setup).or_else(|| setup.read_outline().map(|_| setup.into()));
            self.setups.extend(runnable);
        }
        self.default = match &self.settings.default_model {
            _ if !self.settings.has_several => Some(0),
            Some(name) => Some(self.position(name).ok_or_else(|| {
                let names = Vec::from_iter(self.setups.iter().map(|setup| setup.settings.served_name()));
                format!("default_model is {name}, but the models are: {}", names.join(", "))
            })?),
            None => None,
        };
        Ok(self)
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.setups.iter().position(|setup| setup.settings.is_called(name))
    }
}
