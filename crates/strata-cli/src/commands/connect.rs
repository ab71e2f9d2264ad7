use std::net::{Ipv4Addr, SocketAddr};

use serde_json::json;
use strata_core::protocol::admin::Status;

use super::{say, say_json, say_lines};
use crate::daemon::Daemon;
use crate::error::Error;

/// The settings name this variable, so that the key is in no file and on no screen.
const KEY_VARIABLE: &str = "STRATA_API_KEY";
/// Clients insist on a key even where none is checked.
const NO_KEY: &str = "unused";

#[derive(clap::Args)]
pub struct Arguments {
    client: Client,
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

pub async fn run(daemon: &Daemon, arguments: Arguments) -> Result<(), Error> {
    let status = daemon.status().await?;
    let root = root_url(&status.address);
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
        Client::Codex => say_lines(codex(&status, &base)),
        Client::Opencode => say_json(&opencode(&status, &base)),
        Client::OpenWebui => export("OPENAI_API_KEY", &[("OPENAI_API_BASE_URL", Some(&base))]),
        Client::Cline => say_lines(cline(&status, &base)),
        Client::Aider => export(
            "OPENAI_API_KEY",
            &[("OPENAI_API_BASE", Some(&base)), ("AIDER_MODEL", Some(&format!("openai/{model}")))],
        ),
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

/// TOML, whose strings are written as JSON's.
fn codex(status: &Status, base: &str) -> Vec<String> {
    let mut lines = vec![format!("model = {}", json!(status.model)), "model_provider = \"strata\"".into()];
    lines.extend(status.max_context.map(|tokens| format!("model_context_window = {tokens}")));
    lines.extend(["", "[model_providers.strata]", "name = \"Strata\"", "wire_api = \"responses\""].map(String::from));
    lines.push(format!("base_url = {}", json!(base)));
    lines.extend(status.api_key.then(|| format!("env_key = \"{KEY_VARIABLE}\"")));
    lines
}

fn opencode(status: &Status, base: &str) -> serde_json::Value {
    let key = if status.api_key { format!("{{env:{KEY_VARIABLE}}}") } else { NO_KEY.into() };
    // OpenCode compacts once less than `output` tokens are left.
    let limit = |tokens: usize| json!({ "limit": { "context": tokens, "output": (tokens / 4).min(32_000) } });
    let provider = json!({
        "npm": "@ai-sdk/openai-compatible",
        "name": "Strata",
        "options": { "baseURL": base, "apiKey": key },
        "models": { &status.model: status.max_context.map_or(json!({}), limit) },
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
