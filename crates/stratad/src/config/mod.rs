//! The daemon's settings: flags first, then the environment, then the config file.
//!
//! The file's keys are turned into flags, so both share one parser, one set of defaults and one `--help`.

mod entries;
mod file;
mod flags;
mod keys;
mod replies;
mod values;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches};
use strata_core::chat::Effort;
use strata_core::hub;
use strata_core::protocol::engine::{Device, Speculation};
use strata_core::system::user_folder;

use self::file::{Contents, Flag};
pub use self::flags::Settings;
pub use self::keys::VARIABLE as KEY_VARIABLE;
pub use self::replies::ReplyDefaults;
pub use values::Mtp;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The Python server's, for command lines that were written for it.
const UPSTREAM_PORT: u16 = 8095;

/// The Python server's flags that are accepted with a warning, and whether each takes a value.
const SKIPPED_FLAGS: [(&str, bool); 12] = [
    ("api-monitor", false),
    ("batch-groups", true),
    ("fit-max-tokens", false),
    ("mcp-config", true),
    ("min-free-vram-mib", true),
    ("no-fit-max-tokens", false),
    ("queue-timeout", true),
    ("ready-file", true),
    ("replicas", true),
    ("slot-save-path", true),
    ("split-serve", false),
    ("tokenizer", true),
];

/// llama-server's flags of several letters after one dash, which clap would read letter by letter.
const LLAMA_FLAGS: [(&str, &str); 4] =
    [("-hf", "--model"), ("-hfr", "--model"), ("-np", "--parallel"), ("-ngl", "--n-gpu-layers")];

/// Flags that set the same thing, so that one on the command line overrides all of them in the file.
const RIVALS: [&str; 2] = ["device", "gpu"];

pub fn command() -> Command {
    let skipped = SKIPPED_FLAGS.map(|(name, takes_value)| {
        let flag = Arg::new(name).long(name).hide(true);
        if takes_value { flag } else { flag.action(clap::ArgAction::SetTrue) }
    });
    Settings::command().args(skipped)
}

/// This process's.
pub fn command_line() -> Vec<OsString> {
    let ours =
        |word: OsString| LLAMA_FLAGS.iter().find(|(theirs, _)| word == *theirs).map_or(word, |(_, ours)| ours.into());
    std::env::args_os().map(ours).collect()
}

/// Exits for `--help` and for wrong usage. A stray word is not quoted, because it may be a second key.
pub fn parse_or_exit(command_line: &[OsString]) -> ArgMatches {
    command().try_get_matches_from(command_line).unwrap_or_else(|error| {
        let is_word = error.get(ContextKind::InvalidArg).is_some_and(|word| !word.to_string().starts_with('-'));
        if error.kind() == ErrorKind::UnknownArgument && is_word {
            let problem = "a word belongs to no flag; quote a value that has spaces, and separate a list by commas";
            command().error(error.kind(), problem).exit();
        }
        if error.get(ContextKind::InvalidArg).is_some_and(|flag| flag.to_string().ends_with("gpu-layers")) {
            let problem = "the GPU gets every layer, and as many experts as fit; leave -ngl out, or pass --device cpu";
            command().error(error.kind(), problem).exit();
        }
        error.exit()
    })
}

/// For completions, whose generator would offer hidden flags too.
pub fn visible_command() -> Command {
    Command::new("stratad").args(Settings::command().get_arguments().filter(|flag| !flag.is_hide_set()))
}

pub struct Config {
    /// The server's own settings, and every model's defaults.
    pub top: Settings,
    /// Without those that `--serve-cached` adds.
    pub models: Vec<Settings>,
}

/// Reads every file that the command line names, so a reload calls it again. Logs what will not be honoured.
pub fn load(command_line: &[OsString]) -> Result<Config, String> {
    let given = command().try_get_matches_from(command_line).map_err(|error| first_line(&error))?;
    let mut file = Contents::default();
    let mut place = String::new();
    let path = given.get_one::<PathBuf>("config").cloned().or_else(user_config);
    if let Some(path) = path.as_ref().filter(|path| path.as_os_str() != "/dev/null") {
        place = path.display().to_string();
        file = file::read(&read_text(path)?, path).map_err(|problem| format!("{place}: {problem}"))?;
    }
    let mut flags = std::mem::take(&mut file.flags);
    flags.retain(|flag| !is_overridden(&flag.id, |id| is_set(&given, id)));
    flags.extend(given_flags(&given));
    let skipped = SKIPPED_FLAGS.iter().filter(|(name, _)| is_set(&given, name)).map(|(name, _)| format!("--{name}"));
    file.skipped.extend(skipped);
    let mut top = settings(&flags, &file, "")?;
    top.resolve_keys(file.keys)?;
    if let (None, Some(path)) = (&top.config, &path) {
        tracing::info!("with the settings of {}", path.display());
    }

    let has_top_model = names_model(&flags);
    // Such a file may name only a pack, and the default model would be no stand-in for it.
    if top.config.is_some() && top.engine.is_some() && !has_top_model && file.models.is_empty() {
        return Err(format!("{place} names no model; add \"--native\", \"FILE.gguf\" to its args"));
    }
    let mut models = Vec::new();
    for (name, own) in &file.models {
        let model = one_model(name, own, &flags).map_err(|problem| format!("{place}: models.{name}: {problem}"))?;
        models.push(Settings { api_key: top.api_key.clone(), ..model });
    }
    let is_inherited = file.models.iter().any(|(_, own)| !names_model(&own.flags));
    if (has_top_model && !is_inherited) || (models.is_empty() && !top.serve_cached) {
        models.insert(0, top.clone());
    } else if top.model_name.is_some() || !top.aliases.is_empty() {
        tracing::warn!("model_name and aliases are not used at the top level, where no model is served");
    }
    top.has_several = models.len() > 1 || top.serve_cached;
    for model in &mut models {
        model.has_several = top.has_several;
    }
    check_names(&models)?;
    if let Some(name) = top.default_model.as_ref().filter(|name| !top.has_several && !models[0].is_called(name)) {
        return Err(format!("default_model is {name}, but the only model is {}", models[0].served_name()));
    }
    Ok(Config { top, models })
}

/// The file that the user's unit reads, if there is one.
fn user_config() -> Option<PathBuf> {
    let folder = user_folder("XDG_CONFIG_HOME", ".config")?;
    Some(folder.join("strata/config.json")).filter(|file| file.exists())
}

/// One of the file's `models`, whose `own` settings rank above all others.
fn one_model(name: &str, own: &Contents, top: &[Flag]) -> Result<Settings, String> {
    if name.is_empty() || name.trim() != name {
        return Err("a model's name must not be empty, nor have spaces at its ends".into());
    }
    let is_own = |id: &str| id == "aliases" || own.flags.iter().any(|flag| flag.id == id);
    let inherited = top.iter().filter(|flag| !is_overridden(&flag.id, is_own));
    let flags = Vec::from_iter(inherited.chain(&own.flags).cloned());
    if !names_model(&flags) {
        return Err(r#"it names no model; add "model": "owner/repo:QUANT", or a file or folder"#.into());
    }
    Ok(Settings { model_name: Some(name.into()), ..settings(&flags, own, &format!("models.{name}: "))? })
}

fn names_model(flags: &[Flag]) -> bool {
    flags.iter().any(|flag| flag.id == "model" && flag.word.is_some())
}

fn check_names(models: &[Settings]) -> Result<(), String> {
    for (index, model) in models.iter().enumerate() {
        if let Some(name) = model.names().find(|name| models[..index].iter().any(|other| other.is_called(name))) {
            return Err(format!("two models are called {name}; rename one, or take it out of its aliases"));
        }
    }
    Ok(())
}

/// The command line again, with a word for each value.
fn given_flags(given: &ArgMatches) -> Vec<Flag> {
    let mut flags = Vec::new();
    for flag in command().get_arguments() {
        let id = flag.get_id().as_str();
        if given.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        for value in given.get_raw(id).into_iter().flatten() {
            let mut word = OsString::from(format!("--{}", flag.get_long().expect("every flag has a name")));
            if flag.get_action().takes_values() {
                word.extend(["=".as_ref(), value]);
            }
            flags.push(Flag { id: id.into(), word: Some(word) });
        }
    }
    flags
}

/// Warnings start with `place`.
fn settings(flags: &[Flag], file: &Contents, place: &str) -> Result<Settings, String> {
    let words = ["stratad".into()].into_iter().chain(flags.iter().filter_map(|flag| flag.word.clone()));
    let matches = command().try_get_matches_from(words).map_err(|error| first_line(&error))?;
    let mut settings = Settings::from_arg_matches(&matches).map_err(|error| first_line(&error))?;

    let mut skipped = file.skipped.clone();
    if settings.mtp == Some(values::Mtp::Foreign) {
        skipped.push("--mtp with a folder (name a .gguf or .safetensors file)".into());
    }
    if !skipped.is_empty() {
        tracing::warn!("{place}skipped, because this version of Strata has no such feature: {}", skipped.join(", "));
    }
    for (typo, nearest) in &file.typos {
        tracing::warn!("{place}skipped the unknown setting {typo}; did you mean {nearest}?");
    }
    let drafts_by_mtp = matches!(settings.speculate, Speculation::Auto | Speculation::Mtp);
    if !drafts_by_mtp && matches!(settings.mtp, Some(values::Mtp::File(_) | values::Mtp::Tokens(1..))) {
        tracing::warn!("{place}--mtp is not used, because --speculate is neither auto nor mtp");
    }
    if let Some(asked) = &settings.engine_flags.kv.replaces {
        tracing::warn!("{place}there is no KV format {asked} here, so int8 is used");
    }
    if settings.engine.is_some() && !is_set(&matches, "port") {
        settings.port = UPSTREAM_PORT;
    }
    settings.replies = ReplyDefaults {
        reasoning_effort: settings.reasoning_effort.clone(),
        logs_prompts: settings.verbose,
        repeat_limit: settings.repeat_stop_tokens as usize,
        ..file.replies.clone()
    };
    if settings.engine.is_some() {
        settings.replies.follow_upstream();
    }
    if let Some(word) = settings.reasoning_effort.as_deref().filter(|word| Effort::parse(word).is_none()) {
        tracing::warn!("{place}skipped the reasoning effort {word:?}; use none, low, medium, high or xhigh");
    }
    if settings.rope_scaling.is_none() && (settings.rope_scale.is_some() || settings.yarn_orig_ctx.is_some()) {
        tracing::warn!("{place}--rope-scale and --yarn-orig-ctx are not used without --rope-scaling");
    }
    settings.engine_env.clone_from(&file.engine_env);
    settings.template_text = settings.chat_template.as_deref().map(read_text).transpose()?;
    settings.resolve_gpu();
    settings.model = hub::spelling::in_full(&settings.model);
    Ok(settings)
}

impl Settings {
    pub fn served_name(&self) -> &str {
        self.model_name.as_deref().unwrap_or(&self.model)
    }

    /// What a message about the model starts with.
    pub fn label(&self) -> String {
        if self.has_several { format!("{}: ", self.served_name()) } else { String::new() }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.served_name()].into_iter().chain(self.aliases.iter().map(String::as_str))
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    pub fn prompt_folder(&self) -> Result<PathBuf, String> {
        let folder = match &self.cache_dir {
            Some(folder) => folder.clone(),
            None => hub::prompt_folder().map_err(|_| "there is no home folder; name one with --cache-dir")?,
        };
        std::path::absolute(&folder).map_err(|error| format!("{}: {error}", folder.display()))
    }

    /// Drops the settings that describe the configured model.
    pub fn switch_to(&mut self, model: String) {
        self.model = model;
        self.model_name = None;
        self.aliases.clear();
        self.template_text = None;
        self.rope_scaling = None;
        self.vision |= self.mmproj.take().is_some();
        self.mtp.take_if(|mtp| matches!(mtp, Mtp::File(_)));
    }

    /// The Python server's setup writes `"gpu": 0` whatever the machine, so that one means "the first, if any".
    fn resolve_gpu(&mut self) {
        let device = &mut self.engine_flags.device;
        match self.gpu[..] {
            [] => {}
            [0] if *device == Device::Auto => *device = Device::Prefer(0),
            [0] => {}
            _ if matches!(device, Device::Vulkan(_)) => *device = Device::Vulkan(self.gpu.clone()),
            _ => *device = Device::Cuda(self.gpu.clone()),
        }
    }
}

fn is_set(matches: &ArgMatches, id: &str) -> bool {
    match matches.value_source(id) {
        Some(ValueSource::CommandLine) => true,
        Some(ValueSource::EnvVariable) => matches.get_raw(id).into_iter().flatten().any(|value| !value.is_empty()),
        _ => false,
    }
}

fn is_overridden(id: &str, is_set_above: impl Fn(&str) -> bool) -> bool {
    is_set_above(id) || (RIVALS.contains(&id) && RIVALS.into_iter().any(is_set_above))
}

fn first_line(error: &clap::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
}

fn read_text(path: &Path) -> Result<String, String> {
    use std::io::Read;
    let mut bytes = Vec::new();
    (std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        _ if bytes.len() as u64 > MAX_FILE_BYTES => Err(format!("{} is over the limit of 1 MiB", path.display())),
        (text, _, false) => Ok(text.into_owned()),
        (_, _, true) => Err(format!("{} is not UTF-8 text; save it as UTF-8", path.display())),
    }
}
