//! The daemon's settings: flags first, then the environment, then the config file.
//!
//! The file's keys are turned into flags, so both share one parser, one set of defaults and one `--help`.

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

/// Flags that set the same thing, so that one on the command line overrides all of them in the file.
const RIVALS: [&str; 2] = ["device", "gpu"];

pub fn command() -> Command {
    let skipped = SKIPPED_FLAGS.map(|(name, takes_value)| {
        let flag = Arg::new(name).long(name).hide(true);
        if takes_value { flag } else { flag.action(clap::ArgAction::SetTrue) }
    });
    Settings::command().args(skipped)
}

/// Exits for `--help` and for wrong usage. A stray word is not quoted, because it may be a second key.
pub fn parse_or_exit(command_line: &[OsString]) -> ArgMatches {
    command().try_get_matches_from(command_line).unwrap_or_else(|error| {
        let is_word = error.get(ContextKind::InvalidArg).is_some_and(|word| !word.to_string().starts_with('-'));
        if error.kind() == ErrorKind::UnknownArgument && is_word {
            let problem = "a word belongs to no flag; quote a value that has spaces, and separate a list by commas";
            command().error(error.kind(), problem).exit();
        }
        error.exit()
    })
}

/// For completions, whose generator would offer hidden flags too.
pub fn visible_command() -> Command {
    Command::new("stratad").args(Settings::command().get_arguments().filter(|flag| !flag.is_hide_set()))
}

/// Reads every file that the command line names, so a reload calls it again. Logs what will not be honoured.
pub fn load(command_line: &[OsString]) -> Result<Settings, String> {
    let parse = |words: &[OsString]| command().try_get_matches_from(words).map_err(|error| first_line(&error));
    let given = parse(command_line)?;
    let mut file = file::Contents::default();
    if let Some(path) = given.get_one::<PathBuf>("config") {
        file = file::read(&read_text(path)?, path).map_err(|problem| format!("{}: {problem}", path.display()))?;
    }
    let from_file =
        file.flags.iter().filter(|flag| !is_overridden(&flag.id, &given)).map(|flag| flag.word.clone().into());
    let words: Vec<_> =
        command_line.iter().take(1).cloned().chain(from_file).chain(command_line[1..].to_vec()).collect();
    let matches = parse(&words)?;
    let mut settings = Settings::from_arg_matches(&matches).map_err(|error| first_line(&error))?;

    let skipped = SKIPPED_FLAGS.iter().filter(|(name, _)| is_set(&matches, name)).map(|(name, _)| format!("--{name}"));
    file.skipped.extend(skipped);
    if settings.mtp == Some(values::Mtp::Foreign) {
        file.skipped.push("--mtp with a folder (name a .gguf or .safetensors file)".into());
    }
    if !file.skipped.is_empty() {
        tracing::warn!("skipped, because this version of Strata has no such feature: {}", file.skipped.join(", "));
    }
    for (typo, nearest) in &file.typos {
        tracing::warn!("skipped the unknown setting {typo}; did you mean {nearest}?");
    }
    let drafts_by_mtp = matches!(settings.speculate, Speculation::Auto | Speculation::Mtp);
    if !drafts_by_mtp && matches!(settings.mtp, Some(values::Mtp::File(_) | values::Mtp::Tokens(1..))) {
        tracing::warn!("--mtp is not used, because --speculate is neither auto nor mtp");
    }
    if let Some(asked) = &settings.engine_flags.kv.replaces {
        tracing::warn!("there is no KV format {asked} here, so int8 is used");
    }
    // Such a file may name only a pack, and the default model would be no stand-in for it.
    if let Some(path) = &settings.config
        && settings.engine.is_some()
        && !is_set(&matches, "model")
    {
        return Err(format!("{} names no model; add \"--native\", \"FILE.gguf\" to its args", path.display()));
    }
    if settings.engine.is_some() && !is_set(&matches, "port") {
        settings.port = UPSTREAM_PORT;
    }
    settings.replies = ReplyDefaults {
        reasoning_effort: settings.reasoning_effort.clone(),
        repeat_limit: settings.repeat_stop_tokens as usize,
        ..file.replies
    };
    if settings.engine.is_some() {
        settings.replies.follow_upstream();
    }
    if let Some(word) = settings.reasoning_effort.as_deref().filter(|word| Effort::parse(word).is_none()) {
        tracing::warn!("skipped the reasoning effort {word:?}; use none, low, medium, high or xhigh");
    }
    if settings.rope_scaling.is_none() && (settings.rope_scale.is_some() || settings.yarn_orig_ctx.is_some()) {
        tracing::warn!("--rope-scale and --yarn-orig-ctx are not used without --rope-scaling");
    }
    settings.engine_env = file.engine_env;
    settings.template_text = settings.chat_template.as_deref().map(read_text).transpose()?;
    settings.resolve_gpu();
    settings.resolve_keys(file.keys)?;
    Ok(settings)
}

impl Settings {
    pub fn served_name(&self) -> &str {
        self.model_name.as_deref().unwrap_or(&self.model)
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

fn is_overridden(id: &str, given: &ArgMatches) -> bool {
    is_set(given, id) || (RIVALS.contains(&id) && RIVALS.iter().any(|rival| is_set(given, rival)))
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
