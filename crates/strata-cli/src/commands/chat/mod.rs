mod conversation;
mod reply;

use std::io::{IsTerminal, Read, stdin};
use std::path::{Path, PathBuf};

use reply::Reply;
use serde_json::{Value, json};
use strata_core::protocol::ImageFile;
use strata_core::vision::data_url;

use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// One of the daemon's several models
    #[arg(short, long, value_name = "NAME")]
    pub model: Option<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(clap::Args)]
pub struct Options {
    /// The question. Piped input follows it, or takes the place of a `-`. With neither, a terminal gets a conversation
    prompt: Vec<String>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// An image to show with the first question; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The longest answer
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    /// 0 always takes the likeliest token [default: the model's own]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
}

pub async fn run(daemon: &Daemon, Arguments { model, options }: Arguments) -> Result<(), Error> {
    let mut messages = Vec::from_iter(options.system.iter().map(|text| message("system", text)));
    let images = options.image.iter().map(|path| image(path)).collect::<Result<Vec<_>, _>>()?;
    if options.prompt.is_empty() && stdin().is_terminal() {
        return conversation::hold(daemon, model, &options, messages, images).await;
    }
    messages.push(question(images, &prompt(&options.prompt)?));
    Reply::default().receive(daemon, model.as_deref(), &options, &messages).await
}

fn prompt(words: &[String]) -> Result<String, Error> {
    let has_dash = words.iter().any(|word| word == "-");
    let mut input = Vec::new();
    if has_dash || !stdin().is_terminal() {
        stdin().read_to_end(&mut input)?;
    }
    let input = String::from_utf8_lossy(&input);
    let words: Vec<_> = words.iter().map(|word| if word == "-" { &*input } else { word }).collect();
    let mut prompt = words.join(" ");
    if !has_dash && !input.trim().is_empty() {
        prompt += if prompt.is_empty() { "" } else { "\n\n" };
        prompt += input.trim_end();
    }
    if prompt.trim().is_empty() { Err(Error::Usage("the prompt is empty".into())) } else { Ok(prompt) }
}

fn message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

fn question(images: Vec<Value>, text: &str) -> Value {
    if images.is_empty() {
        return message("user", text);
    }
    json!({"role": "user", "content": Vec::from_iter(images.into_iter().chain([json!({"type": "text", "text": text})]))})
}

fn image(path: &Path) -> Result<Value, Error> {
    let bytes =
        std::fs::read(path).map_err(|error| Error::Failed(format!("cannot read {}: {error}", path.display())))?;
    let url =
        data_url(&ImageFile::new(bytes)).map_err(|problem| Error::Failed(format!("{} {problem}", path.display())))?;
    Ok(json!({"type": "image_url", "image_url": {"url": url}}))
}
