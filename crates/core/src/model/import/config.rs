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
        let mut config = Self { settings: read_json(&folder.join("config.json"))?, ..Self::default() };
        for nested in ["text_config", "rope_parameters", "rope_scaling"] {
            config.flatten(nested);
        }
        Ok(config)
    }

    pub fn flatten(&mut self, key: &str) {
        if let Some(Value::Object(inner)) = self.settings.remove(key) {
            self.settings.extend(inner);
        }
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

    /// These keys, with spaces between them, change nothing.
    pub fn ignore(&self, keys: &str) {
        self.read_keys.borrow_mut().extend(keys.split(' ').map(String::from));
    }

    /// For the keys of this object that the file does not even set to null.
    pub fn defaults(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().expect("it is an object") {
            self.settings.entry(key).or_insert(value.clone());
        }
    }

    /// `from` stands in for `to`, unless that is set too.
    pub fn alias(&mut self, from: &str, to: &str) {
        if let Some(value) = self.value(from).cloned().filter(|_| self.value(to).is_none()) {
            self.set(to, value);
        }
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
        let is_same = |found: &Value| *found == value || (found.is_number() && found.as_f64() == value.as_f64());
        if !self.value(key).is_none_or(is_same) {
            return Err(self.invalid(key, &format!("{value} for Strata to run it")));
        }
        Ok(())
    }

    /// The same for each key of this object.
    pub fn only_these(&self, settings: Value) -> Result<(), Error> {
        for (key, value) in settings.as_object().expect("it is an object") {
            self.only(key, value.clone())?;
        }
        Ok(())
    }

    /// The same for each item of a list.
    pub fn only_each(&self, key: &str, value: impl Into<Value>) -> Result<(), Error> {
        let len = self.get::<Vec<Value>>(key)?.map_or(0, |items| items.len());
        self.only(key, vec![value.into(); len])
    }

    /// For each layer in a list of their kinds, the place of its own among those that are `known`.
    pub fn layer_kinds(&self, key: &str, known: &[&str]) -> Result<Vec<u32>, Error> {
        let kinds: Vec<String> = self.require(key)?;
        let place = |kind: &String| known.iter().position(|name| name == kind).map(|place| place as u32);
        let places = kinds.iter().map(place).collect::<Option<_>>();
        places.ok_or_else(|| self.invalid(key, &format!("{} for Strata to run it", known.join(" or "))))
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
