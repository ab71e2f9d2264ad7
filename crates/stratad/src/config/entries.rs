//! The config file's JSON, with comments and trailing commas. A repeated key is refused, where serde_json would silently keep the last.

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, Unexpected, Visitor};
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq)]
enum Level {
    File,
    Models,
    Model,
}

pub fn parse(text: &str) -> Result<Map<String, Value>, String> {
    // A failed save leaves such a file, which must not drop the keys.
    if text.trim().is_empty() {
        return Err("the file is empty; for no settings, write {}".into());
    }
    let text = plain_json(text)?;
    if text.trim().is_empty() {
        return Ok(Map::new());
    }
    let mut parser = serde_json::Deserializer::from_str(&text);
    let entries = parser.deserialize_map(Level::File).and_then(|entries| parser.end().map(|()| entries));
    entries.map_err(|error| error.to_string())
}

/// Comments and trailing commas become spaces. Line breaks stay, so that an error still names its line.
fn plain_json(text: &str) -> Result<String, &'static str> {
    let mut stripped = text.to_owned();
    json_strip_comments::strip(&mut stripped)
        .map_err(|_| "a comment or a string is never closed, or a / starts no comment")?;
    for (at, _) in text.match_indices('\n') {
        stripped.replace_range(at..=at, "\n");
    }
    Ok(stripped)
}

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Map<String, Value>;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Self::Value, D::Error> {
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level {
    type Value = Map<String, Value>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::File | Self::Model => "an object of settings",
            Self::Models => r#"models by name, such as {"coder": {"model": "owner/repo:Q4_K_M"}}"#,
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Self::Value, A::Error> {
        let mut entries = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            if entries.contains_key(&key) {
                return Err(Error::custom(format!("{key} is set a second time")));
            }
            let value = match self {
                Self::File if key == "models" => source.next_value_seed(Self::Models)?.into(),
                Self::Models => source.next_value_seed(Self::Model)?.into(),
                Self::File | Self::Model => source.next_value()?,
            };
            entries.insert(key, value);
        }
        Ok(entries)
    }

    /// A model without other settings.
    fn visit_str<E: Error>(self, model: &str) -> Result<Self::Value, E> {
        if self != Self::Model {
            return Err(Error::invalid_type(Unexpected::Str(model), &self));
        }
        Ok(Map::from_iter([("model".into(), model.into())]))
    }

    fn visit_unit<E: Error>(self) -> Result<Self::Value, E> {
        Ok(Map::new())
    }
}
