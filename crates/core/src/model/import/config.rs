//! `config.json`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::model::Family;
use crate::store::{Error, read_json};

/// The text model's settings in one flat map, wherever the file nests them. Null is as good as missing.
#[derive(Default)]
pub struct Config {
    settings: Map<String, Value>,
    read_keys: RefCell<BTreeSet<String>>,
}

impl Config {
    pub(super) fn read(folder: &Path) -> Result<Self, Error> {
        let mut settings: Map<String, Value> = read_json(&folder.join("config.json"))?;
        for nested in ["text_config", "rope_parameters", "rope_scaling"] {
            if let Some(Value::Object(inner)) = settings.remove(nested) {
                settings.extend(inner);
            }
        }
        Ok(Self { settings, ..Self::default() })
    }

    pub(super) fn family(&self) -> Result<&'static Family, Error> {
        let model_type = self.value("model_type").and_then(Value::as_str).unwrap_or("(none)");
        Family::find(model_type.trim_end_matches("_text"), |family| family.model_type)
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.read_keys.borrow_mut().insert(key.into());
        self.settings.get(key).filter(|value| !value.is_null())
    }

    pub(super) fn unread(&self) -> impl Iterator<Item = (&str, &Value)> {
        let all = self.settings.iter().map(|(key, value)| (key.as_str(), value));
        all.filter(|(key, _)| !self.read_keys.borrow().contains(*key))
    }

    /// Even as null.
    pub fn has(&self, key: &str) -> bool {
        self.settings.contains_key(key)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.settings.insert(key.into(), value.into());
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let Some(value) = self.value(key) else { return Ok(None) };
        T::deserialize(value).map(Some).map_err(|_| self.invalid(key, "of another type"))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| self.invalid(key, "set in config.json"))
    }

    pub fn size(&self, key: &str) -> Result<usize, Error> {
        let size = self.require(key)?;
        if (1..1 << 20).contains(&size) { Ok(size) } else { Err(self.invalid(key, "between 1 and a million")) }
    }

    /// Refuses a variant that no published model uses, and that would silently change the answer.
    pub fn only(&self, key: &str, value: impl Into<Value>) -> Result<(), Error> {
        let value = value.into();
        if self.value(key).is_some_and(|found| *found != value) {
            return Err(self.invalid(key, &format!("{value} for Strata to run it")));
        }
        Ok(())
    }

    pub fn head_dim(&self) -> Result<usize, Error> {
        if self.value("head_dim").is_some() {
            return self.size("head_dim");
        }
        Ok(self.size("hidden_size")? / self.size("num_attention_heads")?)
    }

    pub fn invalid(&self, key: &str, expected: &str) -> Error {
        let found = self.value(key).map_or("missing".into(), Value::to_string);
        Error::Setting { key: key.into(), found, expected: expected.into() }
    }
}
