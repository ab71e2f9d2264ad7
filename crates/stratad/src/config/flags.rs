//! Every flag. The doc comments are the text of `--help`.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, value_parser};
use clap_complete::Shell;
use strata_core::protocol::EngineFlags;
use strata_core::protocol::engine::{RopeKind, Speculation};

use super::ReplyDefaults;
use super::values;

pub(super) const IMAGE_TOKENS: RangeInclusive<i64> = 64..=8192;

/// Runs a language model and serves the OpenAI, Anthropic and Ollama APIs.
#[derive(Debug, Clone, Parser)]
#[command(name = "stratad", version, args_override_self = true, allow_negative_numbers = true)]
#[command(after_help = "A DURATION is seconds, or such as 90s or 10m. A SIZE is such as 512M or 1.5GiB.")]
pub struct Settings {
    /// A JSON file of settings, read again by a reload; flags override it [default: ~/.config/strata/config.json]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Log each prompt as the model gets it, with all that users wrote
    #[arg(short, long)]
    pub(super) verbose: bool,

    /// Print the completion script for bash, zsh, fish, elvish or powershell
    #[arg(long, value_name = "SHELL", exclusive = true, hide_possible_values = true)]
    pub(super) completions: Option<Shell>,

    /// A .gguf file, a Hugging Face folder, owner/repo[:QUANT], its address, or a part of a cached name
    #[arg(
        short,
        long,
        alias = "hf-repo",
        help_heading = "Model",
        default_value = "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0"
    )]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub model: String,
    /// The name that the APIs report [default: MODEL]
    #[arg(long, help_heading = "Model", value_name = "NAME")]
    pub model_name: Option<String>,
    /// More names for /v1/models to list
    #[arg(long, help_heading = "Model", value_name = "NAMES", value_delimiter = ',')]
    pub aliases: Vec<String>,
    /// Tokens per request, prompt and answer together [default: the model's own]
    #[arg(short = 'c', long, alias = "ctx-size", help_heading = "Model", value_name = "TOKENS", value_parser = values::tokens)]
    pub max_context: Option<u32>,
    /// Stretch the model's positions, for a longer context than it was trained for: yarn, linear or none
    #[arg(long, help_heading = "Model", value_name = "KIND", value_parser = values::rope_kind)]
    pub rope_scaling: Option<RopeKind>,
    /// By this factor [default: as far as --max-context needs]
    #[arg(long, help_heading = "Model", value_name = "FACTOR", value_parser = values::factor)]
    pub rope_scale: Option<f32>,
    /// The context that is stretched [default: the model's own]
    #[arg(long, help_heading = "Model", value_name = "TOKENS")]
    pub yarn_orig_ctx: Option<u32>,
    /// For requests that name none: none, low, medium, high or xhigh
    #[arg(long, help_heading = "Model", value_name = "LEVEL")]
    pub(super) reasoning_effort: Option<String>,
    /// End an answer that has one token this many times in a row, or is stuck in a cycle; 0 never does
    #[arg(long, help_heading = "Model", value_name = "N", default_value_t = 256)]
    pub(super) repeat_stop_tokens: u32,
    /// A Jinja file to use instead of the model's chat template
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// Read images, with the model's own encoder or an mmproj file beside it
    #[arg(long, help_heading = "Model")]
    pub vision: bool,
    /// The vision encoder: an mmproj .gguf file or a Hugging Face folder; implies --vision
    #[arg(long, help_heading = "Model", value_name = "PATH")]
    pub mmproj: Option<PathBuf>,
    /// The most tokens for one image; a larger one is scaled down
    #[arg(long, help_heading = "Model", value_name = "TOKENS", default_value_t = 1536)]
    #[arg(value_parser = value_parser!(u16).range(IMAGE_TOKENS))]
    pub image_tokens: u16,
    /// Never download
    #[arg(long, help_heading = "Model")]
    pub offline: bool,

    /// Serve every model that is on disk too, each under its own name
    #[arg(long, help_heading = "Several models")]
    pub serve_cached: bool,
    /// The one that loads at the start, and takes requests for an unknown name
    #[arg(long, help_heading = "Several models", value_name = "NAME")]
    pub default_model: Option<String>,
    /// The most models that are loaded at once [default: as many as memory holds]
    #[arg(long, help_heading = "Several models", value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub max_loaded: Option<u16>,
    /// The most RAM that all loaded models may hold together [default: what is available]
    #[arg(long, help_heading = "Several models", value_name = "SIZE", value_parser = values::size)]
    pub ram_limit: Option<u64>,

    #[command(flatten)]
    pub engine_flags: EngineFlags,
    /// Requests that are served together
    #[arg(long, help_heading = "Engine", value_name = "N", default_value_t = 4)]
    #[arg(value_parser = value_parser!(u16).range(1..=256))]
    pub parallel: u16,
    /// Requests that may wait behind those; more get a 429
    #[arg(long, help_heading = "Engine", value_name = "N", default_value_t = 1024)]
    pub max_queue: u16,
    /// RAM for cached prompts that no request is using [default: a share of what is spare]
    #[arg(long, help_heading = "Engine", value_name = "SIZE", value_parser = values::size)]
    pub cache_ram: Option<u64>,
    /// Disk space for cached prompts, which outlive the engine; 0 keeps none, and a bare number is MiB
    #[arg(long, help_heading = "Engine", value_name = "SIZE", default_value = "10GiB", value_parser = values::mebibytes)]
    pub cache_disk: u64,
    /// The folder for them [default: ~/.cache/strata/prompts]
    #[arg(long, help_heading = "Engine", value_name = "DIR")]
    pub(super) cache_dir: Option<PathBuf>,
    /// Hold no experts in RAM, and leave them to the system's cache of files
    #[arg(long, help_heading = "Engine")]
    pub mmap_experts: bool,
    /// Keep weights in the file's order, which loads sooner and runs slower on the CPU
    #[arg(long, help_heading = "Engine")]
    pub no_repack: bool,
    /// VRAM that --expert-cache auto leaves to other programs
    #[arg(long, help_heading = "Engine", value_name = "MIB", default_value_t = 700)]
    pub vram_reserve_mib: u32,
    /// Speculative decoding: auto, off, lookup (from the text so far) or mtp (from the model's MTP layer)
    #[arg(long, help_heading = "Engine", value_name = "MODE", default_value = "auto")]
    #[arg(value_parser = values::speculation)]
    pub speculate: Speculation,
    /// A .gguf or .safetensors file with the model's MTP layer, or a fixed length for its drafts
    #[arg(long, help_heading = "Engine", value_name = "FILE|N", value_parser = values::mtp)]
    pub mtp: Option<values::Mtp>,

    /// The address to listen on
    #[arg(long, help_heading = "Network", default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes any free port
    #[arg(long, help_heading = "Network", default_value_t = 8080)]
    pub port: u16,
    /// The admin socket [default: $XDG_RUNTIME_DIR/strata/stratad-PORT.sock]
    #[arg(long, help_heading = "Network", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Open the chat page in a browser
    #[arg(long, help_heading = "Network")]
    pub open: bool,
    /// Keys that clients must send, separated by commas [env: STRATA_API_KEY]
    #[arg(long, help_heading = "Network", value_name = "KEYS")]
    pub api_key: Vec<String>,
    /// A file with one key on each line
    #[arg(long, help_heading = "Network", value_name = "FILE")]
    pub(super) api_key_file: Option<PathBuf>,
    /// Run without a key, even beyond loopback; ignores the keys in the environment and the config file
    #[arg(long, help_heading = "Network")]
    pub(super) no_api_key: bool,
    /// Host names under which the status routes answer, besides localhost and IP addresses; .NAME takes all below it too
    #[arg(long, help_heading = "Network", value_name = "NAMES", value_delimiter = ',', env = "STRATA_ALLOWED_HOSTS")]
    pub allowed_hosts: Vec<String>,
    /// Web pages that may call this server, such as https://chat.example.com
    #[arg(long, help_heading = "Network", value_name = "ORIGINS", value_delimiter = ',', value_parser = values::origin)]
    pub trusted_origins: Vec<String>,
    /// Web pages that may call the generation APIs, and nothing else
    #[arg(long, help_heading = "Network", value_name = "ORIGINS", value_delimiter = ',', value_parser = values::origin)]
    pub cors_origins: Vec<String>,

    /// Load at the first request instead of at the start
    #[arg(long, help_heading = "Lifecycle")]
    pub lazy: bool,
    /// Unload after this long without a request
    #[arg(long, help_heading = "Lifecycle", value_name = "DURATION", value_parser = values::duration)]
    pub idle_unload: Option<Duration>,
    /// How long the engine has between SIGTERM and SIGKILL
    #[arg(long, help_heading = "Lifecycle", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = "3s", alias = "shutdown-timeout")]
    pub stop_timeout: Duration,
    /// How long running requests may delay a reload or an unload
    #[arg(long, help_heading = "Lifecycle", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = "10m")]
    pub drain_timeout: Duration,
    /// Kill an engine that has work and makes no progress for this long; 0 never does
    #[arg(long, help_heading = "Lifecycle", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = "60s")]
    pub hang_timeout: Duration,
    /// Load even if the memory seems not to be there
    #[arg(long, help_heading = "Lifecycle")]
    pub no_memory_check: bool,
    /// A shell command that must succeed before each load
    #[arg(long, help_heading = "Lifecycle", value_name = "COMMAND")]
    pub before_load: Option<String>,
    /// How long that command may take
    #[arg(long, help_heading = "Lifecycle", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = "5m", alias = "before-load-timeout-s")]
    pub before_load_timeout: Duration,
    /// Load even if that command fails
    #[arg(long, help_heading = "Lifecycle")]
    pub before_load_ignore_failure: bool,
    /// Start this instead of stratad itself, with the arguments that make stratad the engine
    #[arg(long, help_heading = "Lifecycle", value_name = "PATH")]
    pub engine_program: Option<PathBuf>,

    // These two are for command lines that were written for the Python server.
    #[arg(long, hide = true, value_parser = values::engine)]
    pub(super) engine: Option<()>,
    #[arg(long, hide = true, value_delimiter = ',')]
    pub(super) gpu: Vec<usize>,

    /// A request's `model` picks one.
    #[arg(skip)]
    pub has_several: bool,
    #[arg(skip)]
    pub template_text: Option<String>,
    #[arg(skip)]
    pub replies: ReplyDefaults,
    #[arg(skip)]
    pub engine_env: Vec<(String, String)>,
}
