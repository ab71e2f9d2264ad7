//! The steps that sentence-transformers takes after the model.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Import;
use crate::model::output::{FIRST, LAST, MEAN};
use crate::store::{Error, optional, read_json};

pub const POOLING_CONFIG: &str = "1_Pooling/config.json";

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
}

impl Import {
    pub(super) fn import_pooling(&mut self) -> Result<(), Error> {
        let modules: Vec<Module> = optional(read_json(&self.path.join("modules.json")))?.unwrap_or_default();
        let classes = Vec::from_iter(modules.iter().filter_map(|module| module.class.rsplit('.').next()));
        if !classes.contains(&"Pooling") {
            return Ok(());
        }
        let config: Map<String, Value> = read_json(&self.path.join(POOLING_CONFIG))?;
        let mut modes = Vec::from_iter(config.get("pooling_mode").and_then(Value::as_str));
        let chosen = config.iter().filter(|(_, value)| **value == true);
        modes.extend(chosen.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")));
        let advice = "choose a model without it";
        let pooling = match modes[..] {
            ["lasttoken"] => LAST,
            // Any other way to pool a decoder leaves it one that generates.
            _ if self.family.head.is_some() => return Ok(()),
            ["mean" | "mean_tokens"] => MEAN,
            ["cls" | "cls_token"] => FIRST,
            _ => return Err(Error::unapplied("pooling_mode", &modes.join(" and "), advice)),
        };
        if let Some(other) = classes.iter().find(|class| !["Transformer", "Pooling", "Normalize"].contains(class)) {
            return Err(Error::unapplied("in modules.json", other, advice));
        }
        self.set("pooling_type", pooling);
        Ok(())
    }
}
