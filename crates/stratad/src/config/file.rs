//! The config file: a JSON object whose keys are the flags' names, or those of the Python server's file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::{Arg, ArgAction, Command};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use strata_core::hub::name::{anchor, place};

use super::entries;
use super::flags::IMAGE_TOKENS;
use super::keys::{self, is_meant_for_access};
use super::replies::{sampling_keys, take_sampling};
use super::{ReplyDefaults, SKIPPED_FLAGS, command, first_line};

/// The Python server's keys and engine arguments that are flags here under another name.
const RENAMED: [(&str, &str); 11] = [
    ("batch", "parallel"),
    ("before-load-timeout-s", "before-load-timeout"),
    ("conversation-cache-mib", "cache-ram"),
    ("engine-silence-s", "hang-timeout"),
    ("idle-unload-s", "idle-unload"),
    ("lazy-load", "lazy"),
    ("native", "model"),
    ("open-browser", "open"),
    ("pool-workers", "threads"),
    ("shutdown-timeout", "stop-timeout"),
    ("slots", "parallel"),
];

/// What Ollama and llama-server call some settings.
const ELSEWHERE: [(&str, &str); 10] = [
    ("ctx-size", "max-context"),
    ("context", "max-context"),
    ("context-length", "max-context"),
    ("n-ctx", "max-context"),
    ("num-ctx", "max-context"),
    ("keep-alive", "idle-unload"),
    ("n-predict", "max-tokens"),
    ("num-predict", "max-tokens"),
    ("num-thread", "threads"),
    ("temp", "sampling.temperature"),
];

/// Keys that are no flags.
const OWN_KEYS: &str =
    "args chat-template-kwargs cwd env max-tokens models reasoning-budget-tokens sampling stop system";

/// The Python server's other keys and arguments, so that none is taken for a typo.
const UPSTREAM: &str = "answer-room anthropic-thinking arch args-written backend batch-mtp before-load-strict codex-compaction-cache \
    codex-thread-titles cuda draft-vocab drafting effort-position env-to-user exe expert-profile expert-profile-save \
    expert-profile-save-every gpu-order gpus-asked hip-ordinal kv-grow kv-resident layer-split lib-dirs log mcp \
    mcp-servers pack pcie-frac ple-gguf ple-io prefill prevent-sleep prompt-cache \
    reasoning-close-retry reasoning-loop-recovery resident-budget-gib resident-experts \
    spec spec-min-p split-skip-if-fits suffix-draft tool-call-recovery tool-markup-retry undeclared-tool-calls \
    user-args vram-elastic vram-segment-mib";

const PATH_FLAGS: [&str; 5] = ["cache-dir", "chat-template", "engine-program", "mmproj", "socket"];

#[derive(Default)]
pub struct Contents {
    pub flags: Vec<Flag>,
    pub keys: keys::Source,
    pub replies: ReplyDefaults,
    pub engine_env: Vec<(String, String)>,
    pub skipped: Vec<String>,
    /// Each with the nearest real name.
    pub typos: Vec<(String, String)>,
    /// By name. Their replies and variables start from these.
    pub models: Vec<(String, Contents)>,
}

#[derive(Clone)]
pub struct Flag {
    pub id: String,
    /// As on a command line, such as `--port=8080`. `None` for a setting that is turned off or left empty.
    pub word: Option<OsString>,
}

struct Reader {
    command: Command,
    /// Relative paths start here.
    base: PathBuf,
    is_one_model: bool,
    contents: Contents,
}

pub fn read(text: &str, path: &Path) -> Result<Contents, String> {
    let mut entries = entries::parse(text)?;
    let models: Map<_, _> = take(&mut entries, "models")?.unwrap_or_default();
    let base = path.parent().unwrap_or(path).into();
    let mut top = Reader { command: command(), base, is_one_model: false, contents: Contents::default() };
    top.read(entries)?;
    for (name, entries) in models {
        let Contents { replies, engine_env, .. } = &top.contents;
        let contents = Contents { replies: replies.clone(), engine_env: engine_env.clone(), ..Contents::default() };
        let mut one = Reader { command: command(), base: top.base.clone(), is_one_model: true, contents };
        let entries = entries.as_object().cloned().unwrap_or_default();
        one.read(entries).map_err(|problem| format!("models.{name}: {problem}"))?;
        top.contents.models.push((name, one.contents));
    }
    Ok(top.contents)
}

impl Reader {
    fn read(&mut self, mut entries: Map<String, Value>) -> Result<(), String> {
        if let Some(folder) = take::<String>(&mut entries, "cwd")? {
            self.base = place(&folder, &self.base);
        }
        // These two may hold secrets, which serde's own errors would quote.
        let args = take(&mut entries, "args").map_err(|_| "args must be a list of words")?;
        let env: Option<Map<_, _>> = take(&mut entries, "env").map_err(|_| "env must be an object of variables")?;
        self.arguments(args.unwrap_or_default())?;
        let mut sampling = take(&mut entries, "sampling")?.unwrap_or_default();
        take_sampling(&mut sampling, &mut self.contents.replies.sampling)
            .map_err(|problem| format!("sampling: {problem}"))?;
        for key in sampling.keys() {
            self.unknown(format!("sampling.{key}"), nearest(key, sampling_keys()).map(String::from));
        }
        self.contents.replies.take(&mut entries)?;
        for (name, value) in env.unwrap_or_default() {
            if name == keys::VARIABLE {
                return Err(format!("env is for the engine's process, so {name} there guards nothing; set api_key"));
            }
            let value = scalar(&value).ok_or_else(|| format!("env: {name} must be text"))?;
            self.contents.engine_env.push((name, value));
        }
        for (key, value) in entries {
            self.setting(&key, value)?;
        }
        Ok(())
    }

    /// The engine's arguments in the Python server's file. A flag's value is whatever follows it, up to the next flag.
    fn arguments(&mut self, words: Vec<Value>) -> Result<(), String> {
        let words: Option<Vec<_>> = words.iter().map(scalar).collect();
        let mut words = (1..).zip(words.ok_or("args: every item must be text")?).peekable();
        while let Some((number, word)) = words.next() {
            let (flag, attached) = word.split_once('=').map_or((&*word, None), |(flag, value)| (flag, Some(value)));
            if !flag.starts_with("--") || flag.contains(' ') {
                return Err(format!(
                    "args: item {number} is no flag; each flag and each value must be an item of its own"
                ));
            }
            let mut following = || words.next_if(|(_, next)| !next.starts_with("--")).map(|(_, next)| next);
            let value = attached.map(String::from).or_else(&mut following);
            let skipped = self.contents.skipped.len();
            self.setting(flag, value.map_or(Value::Bool(true), Value::String))?;
            // One that is skipped may have several values.
            if self.contents.skipped.len() > skipped {
                while following().is_some() {}
            }
        }
        Ok(())
    }

    /// `written` is a key, or a flag with its dashes.
    fn setting(&mut self, written: &str, value: Value) -> Result<(), String> {
        let name = written.trim_start_matches('-').replace('_', "-");
        let long = RENAMED.iter().find(|(theirs, _)| *theirs == name).map_or(&*name, |(_, ours)| ours);
        let Some(flag) = self.flags().find(|flag| flag.get_long() == Some(long)).cloned() else {
            if let Some(real) = real_key(&name) {
                self.unknown(written.into(), Some(real));
                return Ok(());
            }
            let longs = self.flags().filter_map(Arg::get_long);
            let foreign = UPSTREAM.split(' ').chain(SKIPPED_FLAGS.map(|(name, _)| name));
            let names = longs.chain(OWN_KEYS.split(' ')).chain(RENAMED.map(|(theirs, _)| theirs)).chain(foreign);
            let in_kind =
                |name: &str| if written.starts_with('-') { format!("--{name}") } else { name.replace('-', "_") };
            let nearest = nearest(&name, names);
            if nearest != Some(&name) && is_meant_for_access(&name, &value) {
                let real = "api_key, api_key_file, host, allowed_hosts, trusted_origins and cors_origins";
                return Err(format!("{written} is no setting, but seems meant to guard the server; those are {real}"));
            }
            let nearest = nearest.filter(|&nearest| nearest != name).map(in_kind);
            self.unknown(written.into(), nearest);
            return Ok(());
        };
        if self.is_one_model {
            check_place(&flag, written)?;
        }
        let id = flag.get_id().to_string();
        self.contents.flags.push(Flag { id: id.clone(), word: None });
        let items = match value {
            _ if long.contains("api-key") => return self.key_setting(long, value),
            // The Python server's switch for drafts from the MTP layer.
            Value::Bool(is_on) if long == "mtp" && !written.starts_with('-') => {
                Vec::from_iter((!is_on).then(|| 0.into()))
            }
            Value::Object(settings) if long == "vision" => return self.vision(settings),
            Value::Array(items) if matches!(flag.get_action(), ArgAction::Append) => items,
            Value::Array(words) if long == "before-load" => vec![shell_command(&words).into()],
            other => vec![other],
        };
        for item in items.iter().filter(|item| !item.is_null() && item.as_str() != Some("")) {
            let word = match (flag.get_action().takes_values(), scalar(item)) {
                (true, Some(text)) if name == "conversation-cache-mib" && text == "auto" => continue,
                (true, Some(text)) => format!("--{long}={}", self.translate(&name, long, text)),
                (true, None) => return Err(format!("{written} needs text or a number")),
                (false, _) if item == true => format!("--{long}"),
                (false, _) if item == false => continue,
                (false, _) => return Err(format!("{written} is a switch, so it is true or false, not {item}")),
            };
            let check = self.command.clone().try_get_matches_from(["stratad", &word]);
            check.map_err(|error| format!("{written}: {}", first_line(&error)))?;
            self.contents.flags.push(Flag { id: id.clone(), word: Some(word.into()) });
        }
        Ok(())
    }

    fn key_setting(&mut self, long: &str, value: Value) -> Result<(), String> {
        let keys = &mut self.contents.keys;
        match (long, value) {
            (_, Value::Null) => {}
            ("api-key", Value::String(word)) if word.trim().eq_ignore_ascii_case("none") => keys.says_none = true,
            ("api-key", value) => keys.add(&value)?,
            ("api-key-file", Value::String(path)) if !path.trim().is_empty() => {
                keys.file = Some(place(&path, &self.base))
            }
            ("api-key-file", _) => return Err("api_key_file must name a file".into()),
            (_, Value::Bool(waived)) => keys.waived = waived,
            _ => return Err("no_api_key is a switch, so it is true or false".into()),
        }
        Ok(())
    }

    /// The Python server's settings for its encoder. If its mmproj is gone, one beside the model may still do.
    fn vision(&mut self, settings: Map<String, Value>) -> Result<(), String> {
        for (key, value) in settings {
            if let ("max_tokens", Some(tokens)) =
                (key.as_str(), scalar(&value).and_then(|text| text.parse::<u64>().ok()))
            {
                self.setting(
                    "image_tokens",
                    tokens.clamp(*IMAGE_TOKENS.start() as u64, *IMAGE_TOKENS.end() as u64).into(),
                )?;
                continue;
            }
            let mmproj = if key == "mmproj" { value.as_str() } else { None };
            match mmproj.map(|file| place(file, &self.base)) {
                Some(file) if file.exists() => self.setting(&key, value)?,
                Some(file) => tracing::warn!("skipped vision.mmproj, because there is no {}", file.display()),
                None => self.contents.skipped.push(format!("vision.{key}")),
            }
        }
        Ok(())
    }

    fn translate(&self, name: &str, long: &str, text: String) -> String {
        match (name, text.parse::<u16>()) {
            // The Python server's engine computes on its main thread too.
            ("pool-workers", Ok(workers)) => (u32::from(workers) + 1).to_string(),
            ("conversation-cache-mib", _) => text + "MiB",
            ("mtp", Err(_)) => place(&text, &self.base).to_string_lossy().into_owned(),
            _ if long == "model" => anchor(&text, &self.base),
            _ if PATH_FLAGS.contains(&long) => place(&text, &self.base).to_string_lossy().into_owned(),
            _ => text,
        }
    }

    /// Those that a file can set.
    fn flags(&self) -> impl Iterator<Item = &Arg> {
        let skipped = |flag: &Arg| SKIPPED_FLAGS.iter().any(|(name, _)| flag.get_id() == name);
        self.command
            .get_arguments()
            .filter(move |flag| !["config", "completions"].contains(&flag.get_id().as_str()) && !skipped(flag))
    }

    fn unknown(&mut self, written: String, nearest: Option<String>) {
        match nearest {
            Some(nearest) => self.contents.typos.push((written, nearest)),
            None => self.contents.skipped.push(written),
        }
    }
}

/// For a setting among one model's.
fn check_place(flag: &Arg, written: &str) -> Result<(), String> {
    if flag.get_id() == "model_name" {
        return Err(format!("{written} has no place here, because a model's name is its key; aliases adds more"));
    }
    if flag.get_id() == "lazy" || matches!(flag.get_help_heading(), Some("Network" | "Several models")) {
        return Err(format!("{written} holds for the whole server; move it to the top level"));
    }
    Ok(())
}

/// For a setting that has another name or place here.
fn real_key(name: &str) -> Option<String> {
    let key = name.replace('-', "_");
    if sampling_keys().contains(&key.as_str()) {
        return Some(format!("sampling.{key}"));
    }
    ELSEWHERE.iter().find(|(theirs, _)| *theirs == name).map(|(_, ours)| ours.replace('-', "_"))
}

fn nearest<'a>(name: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.trim().to_lowercase();
    let distances = names.into_iter().map(|known| (strsim::osa_distance(&name, known), known));
    distances
        .min_by_key(|&(distance, _)| distance)
        .filter(|&(distance, _)| distance <= name.len() / 4)
        .map(|(_, known)| known)
}

/// The Python server also takes a command as a list of its words.
fn shell_command(words: &[Value]) -> String {
    let quoted = words.iter().filter_map(scalar).map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    quoted.collect::<Vec<_>>().join(" ")
}

pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        // 4096.0 is as good a count as 4096.
        Value::Number(number) if number.is_f64() => number.as_f64().map(|number| number.to_string()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

pub fn take<T: DeserializeOwned>(entries: &mut Map<String, Value>, key: &str) -> Result<Option<T>, String> {
    serde_json::from_value(entries.shift_remove(key).unwrap_or_default()).map_err(|error| format!("{key}: {error}"))
}

/// With or without quotes, as a flag's value.
pub fn number<T: FromStr>(entries: &mut Map<String, Value>, key: &str, kind: &str) -> Result<Option<T>, String> {
    let parse = |value: Value| {
        scalar(&value).and_then(|text| text.trim().parse().ok()).ok_or(format!("{key} must be {kind}, not {value}"))
    };
    entries.shift_remove(key).filter(|value| !value.is_null()).map(parse).transpose()
}

pub fn count(entries: &mut Map<String, Value>, key: &str) -> Result<Option<usize>, String> {
    number(entries, key, "a whole number from 0")
}
