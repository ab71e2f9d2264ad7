//! API keys. Whatever is unclear about them stops the start, and no message quotes one.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Settings, read_text};

pub const VARIABLE: &str = "STRATA_API_KEY";

/// The settings that decide who may call, without their dashes.
const ACCESS_SETTINGS: [&str; 7] =
    ["apikey", "apikeyfile", "noapikey", "host", "allowedhosts", "trustedorigins", "corsorigins"];
/// What other programs call a key, or its file.
const SYNONYMS: &str = "accesskey accesstoken apitoken auth authkey authtoken bearertoken key keyfile keys keysfile \
    masterkey password secret secretkey serverapikey strataapikey token";

/// What one source of settings says about keys.
#[derive(Default)]
pub struct Source {
    /// `Some` if the setting is there at all, however blank.
    pub keys: Option<Vec<String>>,
    pub file: Option<PathBuf>,
    pub waived: bool,
    /// The Python server's word for no key.
    pub says_none: bool,
}

impl Source {
    fn is_silent(&self) -> bool {
        self.keys.is_none() && self.file.is_none() && !self.waived
    }

    /// Takes a config file's `api_key`: keys separated by commas, or a list whose items are whole keys.
    pub fn add(&mut self, value: &Value) -> Result<(), String> {
        let text = |value| super::file::scalar(value).ok_or("api_key must be text, or a list of texts");
        let mut keys = Vec::new();
        match value {
            Value::Null => return Ok(()),
            Value::Array(items) => {
                for item in items {
                    keys.push(text(item)?.trim().to_owned());
                }
            }
            one => keys = split(&text(one)?),
        }
        self.keys.get_or_insert_default().extend(keys);
        Ok(())
    }

    fn read(self, place: &str) -> Result<Vec<String>, String> {
        if self.waived && (self.keys.is_some() || self.file.is_some()) {
            return Err(format!("{place} both gives an API key and asks for none; leave one out"));
        }
        let is_blank = |keys: &Vec<String>| keys.is_empty() || keys.iter().any(String::is_empty);
        if self.keys.as_ref().is_some_and(is_blank) {
            return Err(format!(
                "the API key in {place} is blank; give a key, or pass --no-api-key to run without one"
            ));
        }
        let mut keys = self.keys.unwrap_or_default();
        if let Some(path) = &self.file {
            keys.extend(read_file(path)?);
        }
        Ok(keys)
    }
}

impl Settings {
    /// Takes the keys of the command line, or else of the environment, or else of the config file.
    pub(super) fn resolve_keys(&mut self, mut file: Source) -> Result<(), String> {
        // Only in that server's files is this plainly meant to open the server to the network.
        file.waived |= file.says_none && self.engine.is_some() && file.is_silent();
        let flags = Source {
            keys: (!self.api_key.is_empty()).then(|| split(&self.api_key.join(","))),
            file: self.api_key_file.take(),
            waived: self.no_api_key,
            says_none: false,
        };
        let keys = std::env::var_os(VARIABLE).map(|text| split(&text.to_string_lossy()));
        let variable = Source { keys, ..Source::default() };
        let has_variable = variable.keys.as_ref().is_some_and(|keys| !keys.is_empty());
        let (source, place) = if !flags.is_silent() {
            (flags, "the command line")
        } else if has_variable || file.is_silent() {
            (variable, VARIABLE)
        } else {
            (file, "the config file")
        };
        self.no_api_key = source.waived;
        self.api_key = source.read(place)?;
        Ok(())
    }

    pub fn check_exposure(&self, address: SocketAddr) -> Result<(), String> {
        if address.ip().to_canonical().is_loopback() || !self.api_key.is_empty() {
            return Ok(());
        }
        let danger = format!("anyone who can reach {address} can use and unload the model");
        if !self.no_api_key {
            return Err(format!(
                "without an API key, {danger}; set --api-key-file, or pass --no-api-key to allow that"
            ));
        }
        tracing::warn!("NO API KEY: {danger}");
        Ok(())
    }
}

/// Whether an unknown setting was probably meant to guard the server, itself or by a key inside it.
pub fn is_meant_for_access(name: &str, value: &Value) -> bool {
    let name = letters(name);
    let is_near = |setting: &&str| strsim::osa_distance(&name, setting) <= setting.len().div_ceil(5);
    let mut inner = value.as_object().into_iter().flatten().map(|(name, _)| letters(name));
    ACCESS_SETTINGS.iter().any(is_near)
        || SYNONYMS.split(' ').any(|synonym| synonym == name)
        || name.starts_with("apikey")
        || inner.any(|name| name.starts_with("apikey"))
}

fn letters(name: &str) -> String {
    name.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect()
}

fn split(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|key| !key.is_empty()).map(String::from).collect()
}

fn read_file(path: &Path) -> Result<Vec<String>, String> {
    let text = read_text(path)?.replace("\r\n", "\n");
    let mut keys = Vec::new();
    for (index, line) in text.split(['\n', '\r']).map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let Some(key) = key_on(line) else {
            let advice = "write one key on a line, in quotes if it has unusual characters, and start comments with #";
            return Err(format!("line {} of {} is not plainly an API key; {advice}", index + 1, path.display()));
        };
        keys.push(key.into());
    }
    if keys.is_empty() {
        return Err(format!("{} holds no API key; put one on each line", path.display()));
    }
    Ok(keys)
}

/// `None` for a line that may be something else: a label, a list, an assignment or another language's comment.
fn key_on(line: &str) -> Option<&str> {
    let is_comment = |rest: &str| rest.is_empty() || rest.trim_start().starts_with('#');
    for quote in ['"', '\''] {
        if let Some(quoted) = line.strip_prefix(quote) {
            let (key, rest) = quoted.split_once(quote)?;
            return Some(key.trim()).filter(|key| !key.is_empty() && is_comment(rest));
        }
    }
    let (key, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let is_plain = key.chars().all(|each| each.is_ascii_graphic() && !",;\"'[]{}".contains(each));
    let is_assignment = key.split_once('=').is_some_and(|(name, _)| name.to_lowercase().contains("key"));
    let is_label = key.ends_with(':') || key.starts_with("//") || !key.contains(char::is_alphanumeric);
    (is_comment(rest) && is_plain && !is_assignment && !is_label).then_some(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_key_or_none_and_never_another() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let key = format!("k{}{}", random.u64(..), random.choice(["", "==", "+/", "#x", ":x"]).unwrap());
            let comment = random.choice(["", " #", "\t# \"laptop\", old"]).unwrap();
            for line in [format!("{key}{comment}"), format!("\"{key}\"{comment}"), format!("'{key}'{comment}")] {
                assert_eq!(key_on(&line), Some(key.as_str()), "{line}");
            }
            let before = random.choice(["STRATA_API_KEY=", "alice: ", "- ", "//", ";", "a,", "\u{200B}", "["]).unwrap();
            assert_eq!(key_on(&format!("{before}{key}{comment}")), None);
        }
        assert_eq!(["keys:", "---", "\"\"", "\"a\" \"b\""].map(key_on), [None; 4]);
    }

    #[test]
    fn every_slip_of_one_letter_in_an_access_setting_is_noticed() {
        for setting in ["api_key", "api_key_file", "allowed_hosts", "trusted_origins", "cors_origins"] {
            for at in 0..setting.len() {
                for slip in ["", "x", &setting[at..=at].repeat(2)] {
                    let name = [&setting[..at], slip, &setting[at + 1..]].concat();
                    assert!(is_meant_for_access(&name, &Value::Null), "{name}");
                }
            }
        }
        assert!(!["api_monitor", "tokenizer", "notes"].iter().any(|name| is_meant_for_access(name, &Value::Null)));
    }
}
