use std::io::{IsTerminal, Read, Write, stderr, stdin, stdout};
use std::path::{Path, PathBuf};

use http_body_util::BodyExt;
use serde_json::{Value, json};
use strata_core::protocol::ImageFile;
use strata_core::system::terminal::printable;
use strata_core::vision::data_url;

use crate::daemon::{Daemon, lost, reported};
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// The question. Piped input follows it, or takes the place of a `-`. With neither, a terminal gets a conversation
    prompt: Vec<String>,
    /// One of the daemon's several models
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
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

pub async fn run(daemon: &Daemon, arguments: Arguments) -> Result<(), Error> {
    let mut messages = Vec::from_iter(arguments.system.iter().map(|text| message("system", text)));
    let mut images = arguments.image.iter().map(|path| image(path)).collect::<Result<Vec<_>, _>>()?;
    if !arguments.prompt.is_empty() || !stdin().is_terminal() {
        messages.push(question(images, &prompt(&arguments.prompt)?));
        return answer(daemon, &arguments, &messages).await.map(drop);
    }
    let status = super::pick(daemon.status().await?, arguments.model.as_deref())?;
    writeln!(stderr(), "Talking to {}. Ctrl+D ends.", printable(&status.model, &[]))?;
    loop {
        write!(stderr(), "\n> ")?;
        let Some(line) = stdin().lines().next().transpose()? else { return Ok(writeln!(stderr())?) };
        if line.trim().is_empty() {
            continue;
        }
        messages.push(question(std::mem::take(&mut images), &line));
        match answer(daemon, &arguments, &messages).await {
            Ok(text) => messages.push(message("assistant", &text)),
            // The conversation so far outlives one failed answer.
            Err(Error::Failed(problem)) => {
                let lost = messages.pop().is_some_and(|question| question["content"].is_array());
                let problem = problem + if lost { " (the conversation goes on without the images)" } else { "" };
                writeln!(stderr(), "strata: {}", printable(&problem, &[]))?;
            }
            Err(other) => return Err(other),
        }
    }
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

/// Streams the answer to stdout and the model's reasoning to stderr.
async fn answer(daemon: &Daemon, arguments: &Arguments, messages: &[Value]) -> Result<String, Error> {
    let Arguments { model, max_tokens, temperature, .. } = arguments;
    let request = json!({"model": model, "messages": messages, "stream": true, "max_tokens": max_tokens, "temperature": temperature});
    let mut body = daemon.post("/v1/chat/completions", &request).await?;
    let mut unread = Vec::new();
    let mut reply = Reply::default();
    while let Some(frame) = body.frame().await {
        unread.extend_from_slice(&frame.map_err(lost)?.into_data().unwrap_or_default());
        let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for line in unread.drain(..whole).as_slice().split(|&byte| byte == b'\n') {
            let event = line.strip_prefix(b"data:").and_then(|data| serde_json::from_slice(data).ok());
            if reply.show(&event.unwrap_or_default())? {
                // The rest is only the stream's closing, but leaving it unread would be hanging up.
                body.collect().await.map_err(lost)?;
                return Ok(reply.text);
            }
        }
    }
    Err(lost("the stream ended early"))
}

#[derive(Default)]
struct Reply {
    text: String,
    reasoning: bool,
}

impl Reply {
    /// Returns whether the answer is complete.
    fn show(&mut self, event: &Value) -> Result<bool, Error> {
        let choice = &event["choices"][0];
        let error = reported(event);
        let piece = |name| choice["delta"][name].as_str().filter(|piece| !piece.is_empty());
        let over = error.is_some() || choice["finish_reason"].is_string();
        if let Some(thought) = piece("reasoning_content") {
            let (dim, plain) = if stderr().is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
            write!(stderr(), "{dim}{}{plain}", printable(thought, &['\n', '\t']))?;
            self.reasoning = true;
        }
        if (over || piece("content").is_some()) && std::mem::take(&mut self.reasoning) {
            writeln!(stderr(), "\n")?;
        }
        if let Some(text) = piece("content") {
            let shown = if stdout().is_terminal() { &printable(text, &['\n', '\t']) } else { text };
            write!(stdout(), "{shown}").and_then(|()| stdout().flush())?;
            self.text += text;
        }
        if over && !self.text.is_empty() && !self.text.ends_with('\n') {
            writeln!(stdout())?;
        }
        if choice["finish_reason"] == "length" {
            writeln!(stderr(), "strata: the answer was cut off by its token limit")?;
        }
        error.map_or(Ok(over), Err)
    }
}
