//! Shows an answer as it comes.

use std::io::{IsTerminal, Write, stderr, stdout};

use http_body_util::BodyExt;
use serde_json::{Value, json};
use strata_core::system::terminal::printable;

use super::Options;
use crate::daemon::{Daemon, lost, reported};
use crate::error::Error;

#[derive(Default)]
pub struct Reply {
    pub text: String,
    reasoning: bool,
}

impl Reply {
    /// Streams the answer to stdout and the model's reasoning to stderr. If this is dropped, `text` has what came.
    pub async fn receive(
        &mut self,
        daemon: &Daemon,
        model: Option<&str>,
        options: &Options,
        messages: &[Value],
    ) -> Result<(), Error> {
        let Options { max_tokens, temperature, .. } = options;
        let request = json!({"model": model, "messages": messages, "stream": true, "max_tokens": max_tokens, "temperature": temperature});
        let mut body = daemon.post("/v1/chat/completions", &request).await?;
        let mut unread = Vec::new();
        while let Some(frame) = body.frame().await {
            unread.extend_from_slice(&frame.map_err(lost)?.into_data().unwrap_or_default());
            let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            for line in unread.drain(..whole).as_slice().split(|&byte| byte == b'\n') {
                let event = line.strip_prefix(b"data:").and_then(|data| serde_json::from_slice(data).ok());
                if self.show(&event.unwrap_or_default())? {
                    // The rest is only the stream's closing, but leaving it unread would be hanging up.
                    body.collect().await.map_err(lost)?;
                    return Ok(());
                }
            }
        }
        Err(lost("the stream ended early"))
    }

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
