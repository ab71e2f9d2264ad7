mod codex;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde_json::{Value, json};
use strata_core::protocol::admin::Status;

use super::model::failed;
use super::{say, say_json, say_lines};
use crate::daemon::Target;
use crate::error::Error;

/// The settings name this variable, so that the key is in no file and on no screen.
const KEY_VARIABLE: &str = "STRATA_API_KEY";
/// Clients insist on a key even where none is checked.
const NO_KEY: &str = "unused";
const EFFORTS: [&str; 4] = ["none", "low", "medium", "high"];

#[derive(clap::Args)]
pub struct Arguments {
    client: Client,
    /// Where clients reach the server, if that is through a proxy such as llama-swap
    #[arg(long, value_parser = url)]
    url: Option<String>,
    /// One of the daemon's several models, or the name that clients ask for at the proxy
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    model: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Client {
    /// Shell variables for Claude Code
    #[value(alias = "claude")]
    ClaudeCode,
    /// ~/.codex/config.toml
    Codex,
    /// ~/.config/opencode/opencode.json
    Opencode,
    /// Shell variables for Open WebUI
    #[value(alias = "openwebui")]
    OpenWebui,
    /// The fields of Cline's settings page
    Cline,
    /// Shell variables for Aider
    Aider,
    /// Shell variables for scripts that use OpenAI's SDK
    Openai,
    /// Shell variables for scripts that use Anthropic's SDK
    Anthropic,
}

pub async fn run(target: &Target, arguments: Arguments) -> Result<(), Error> {
    // A proxy starts the daemon only when it is needed.
    let is_described = arguments.url.is_some() && arguments.model.is_some();
    let daemon = if is_described { target.connect_if_running().await? } else { Some(target.connect().await?) };
    let mut status = match daemon {
        Some(daemon) => super::pick(daemon.status().await?, arguments.model.as_deref())?,
        None => Status::default(),
    };
    if status.max_context.is_none() {
        eprintln!("warning: no daemon has read the model, so its context and abilities are left out; load it first");
    }
    status.model = arguments.model.unwrap_or(status.model);
    let root = arguments.url.unwrap_or_else(|| root_url(&status.address));
    let base = format!("{root}/v1");
    let model = status.model.as_str();
    let context = status.max_context.map(|tokens| tokens.to_string());
    let export = |key_name: &str, variables: &[(&str, Option<&str>)]| {
        for (name, value) in variables.iter().filter_map(|&(name, value)| Some((name, value?))) {
            say(format!("export {name}='{}'", value.replace('\'', r"'\''")))?;
        }
        say(if status.api_key {
            format!("export {key_name}=\"${KEY_VARIABLE}\"")
        } else {
            format!("export {key_name}={NO_KEY}")
        })
    };
    match arguments.client {
        Client::ClaudeCode => export(
            "ANTHROPIC_AUTH_TOKEN",
            &[
                ("ANTHROPIC_BASE_URL", Some(&root)),
                ("ANTHROPIC_MODEL", Some(model)),
                ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", context.as_deref()),
            ],
        ),
        Client::Codex => say_lines(codex::config(&status, &base)?),
        Client::Opencode => say_json(&opencode(&status, &base)),
        Client::OpenWebui => export("OPENAI_API_KEY", &[("OPENAI_API_BASE_URL", Some(&base))]),
        Client::Cline => say_lines(cline(&status, &base)),
        Client::Aider => {
            let name = format!("openai/{model}");
            let file = keep("aider", &status, &base, &json!({ &name: aider(&status) }))?;
            export(
                "OPENAI_API_KEY",
                &[
                    ("OPENAI_API_BASE", Some(&base)),
                    ("AIDER_MODEL", Some(&name)),
                    ("AIDER_MODEL_METADATA_FILE", Some(&file)),
                ],
            )
        }
        Client::Openai => export("OPENAI_API_KEY", &[("OPENAI_BASE_URL", Some(&base))]),
        Client::Anthropic => export("ANTHROPIC_API_KEY", &[("ANTHROPIC_BASE_URL", Some(&root))]),
    }
}

/// A daemon that listens on every address is reached from here on loopback.
fn root_url(address: &str) -> String {
    match address.parse::<SocketAddr>() {
        Ok(any) if any.ip().is_unspecified() => format!("http://{}:{}", Ipv4Addr::LOCALHOST, any.port()),
        _ => format!("http://{address}"),
    }
}

/// With or without `/v1`.
fn url(text: &str) -> Result<String, &'static str> {
    let root = text.trim().trim_end_matches('/').trim_end_matches("/v1");
    let is_whole = root.parse::<hyper::Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    is_whole.then(|| root.into()).ok_or("use such as http://127.0.0.1:8080")
}

/// Writes what a client takes only from a file of its own, and returns its path. Each server and model has its own.
fn keep(client: &str, status: &Status, base: &str, content: &Value) -> Result<String, Error> {
    let data = std::env::var_os("XDG_DATA_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let data = data.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    let folder = data.ok_or_else(|| failed("there is no folder for the client's file; set HOME"))?.join("strata");
    let tail = |text: &str| text[text.floor_char_boundary(text.len().saturating_sub(64))..].to_string();
    let name =
        format!("{}-{}", tail(&status.model), tail(base)).replace(|each: char| !each.is_ascii_alphanumeric(), "-");
    let path = std::path::absolute(folder.join(format!("{client}-{name}.json"))).map_err(failed)?;
    let written = std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, format!("{content:#}\n")));
    written.map_err(|error| failed(format!("cannot write {}: {error}", path.display())))?;
    Ok(path.to_string_lossy().into())
}

/// What a client should keep free for an answer.
fn output_tokens(context: usize) -> usize {
    (context / 4).min(32_000)
}

fn inputs(status: &Status) -> &'static [&'static str] {
    if status.images { &["text", "image"] } else { &["text"] }
}

/// In LiteLLM's terms.
fn aider(status: &Status) -> Value {
    let mut facts = json!({
        "litellm_provider": "openai",
        "mode": "chat",
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
        "supports_vision": status.images,
    });
    if let Some(context) = status.max_context {
        facts["max_input_tokens"] = context.into();
        facts["max_output_tokens"] = output_tokens(context).into();
    }
    facts
}

fn opencode(status: &Status, base: &str) -> Value {
    let key = if status.api_key { format!("{{env:{KEY_VARIABLE}}}") } else { NO_KEY.into() };
    let mut model = json!({
        "tool_call": true,
        "reasoning": status.reasoning,
        "attachment": status.images,
        "modalities": { "input": inputs(status), "output": ["text"] },
    });
    if let Some(context) = status.max_context {
        // OpenCode compacts once less than `output` tokens are left.
        model["limit"] = json!({ "context": context, "output": output_tokens(context) });
    }
    if status.reasoning {
        model["variants"] = EFFORTS.into_iter().map(|effort| (effort, json!({ "reasoningEffort": effort }))).collect();
    }
    let provider = json!({
        "npm": "@ai-sdk/openai-compatible",
        "name": "Strata",
        "options": { "baseURL": base, "apiKey": key },
        "models": { &status.model: model },
    });
    json!({ "model": format!("strata/{}", status.model), "provider": { "strata": provider } })
}

fn cline(status: &Status, base: &str) -> Vec<String> {
    let key = if status.api_key { "the daemon's --api-key" } else { NO_KEY };
    let fields =
        [("API Provider", "OpenAI Compatible"), ("Base URL", base), ("API Key", key), ("Model ID", &status.model)];
    let context = status.max_context.map(|tokens| format!("Context Window Size: {tokens}"));
    fields.iter().map(|(name, value)| format!("{name}: {value}")).chain(context).collect()
}
