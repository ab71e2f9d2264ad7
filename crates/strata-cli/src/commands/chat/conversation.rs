//! A conversation in a terminal.

use std::io::{Write, stderr};
use std::path::PathBuf;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use serde_json::Value;
use strata_core::system::terminal::printable;
use strata_core::system::user_folder;

use super::{Options, Reply, message, question};
use crate::commands::load::load;
use crate::commands::model::failed;
use crate::commands::pick;
use crate::daemon::Daemon;
use crate::error::Error;

const HELP: &str = "\
/clear         Start a new conversation
/model [NAME]  Show the models, or go on with another
/bye           Leave, as Ctrl+D does
/help          Show this
Ctrl+C stops an answer. The arrow keys and Ctrl+R bring back earlier questions, but none that began with a space.";

struct Conversation<'a> {
    daemon: &'a Daemon,
    model: Option<String>,
    options: &'a Options,
    messages: Vec<Value>,
    /// For the next question.
    images: Vec<Value>,
}

pub async fn hold(
    daemon: &Daemon,
    model: Option<String>,
    options: &Options,
    messages: Vec<Value>,
    images: Vec<Value>,
) -> Result<(), Error> {
    let status = pick(daemon.status().await?, model.as_deref())?;
    tell(&format!("Talking to {}. /help lists the commands, and Ctrl+D ends.", status.model))?;
    let mut conversation = Conversation { daemon, model, options, messages, images };
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).history_ignore_space(true);
    let mut editor = DefaultEditor::with_config(config.build()).map_err(failed)?;
    // A conversation needs no history, so none of this is worth an error.
    let history = history_file();
    let _first_time = history.as_ref().map(|file| editor.load_history(file));
    loop {
        tell("")?;
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                tell("Ctrl+D or /bye ends.")?;
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(failed(error)),
        };
        let _not_kept = history.as_ref().map(|file| editor.append_history(file));
        let (word, rest) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let done = match word {
            "" => Ok(()),
            "/bye" | "/exit" | "/quit" => return Ok(()),
            "/help" | "/?" => tell(HELP),
            "/clear" => conversation.clear(),
            "/model" => conversation.choose(rest.trim()).await,
            // A question may well begin with a path or a comment.
            _ if is_command(word) && rest.is_empty() => tell(&format!("There is no {word}; /help lists the commands.")),
            _ => conversation.ask(&line).await,
        };
        match done {
            // The conversation so far outlives one failure.
            Err(Error::Failed(problem)) => tell(&format!("strata: {problem}"))?,
            other => other?,
        }
    }
}

impl Conversation<'_> {
    fn clear(&mut self) -> Result<(), Error> {
        self.messages.retain(|message| message["role"] == "system");
        tell("Cleared.")
    }

    async fn choose(&mut self, name: &str) -> Result<(), Error> {
        if !name.is_empty() {
            let Some(loaded) = unless_interrupted(load(self.daemon, Some(name.into()), false)).await? else {
                return Ok(());
            };
            self.model = Some(loaded.0);
        }
        let status = self.daemon.status().await?;
        let names = Vec::from_iter(status.models.keys().cloned());
        tell(&format!("Talking to {}.", pick(status, self.model.as_deref())?.model))?;
        if name.is_empty() && !names.is_empty() { tell(&format!("There are: {}", names.join(", "))) } else { Ok(()) }
    }

    async fn ask(&mut self, text: &str) -> Result<(), Error> {
        let has_images = !self.images.is_empty();
        self.messages.push(question(std::mem::take(&mut self.images), text));
        let mut reply = Reply::default();
        let receiving = reply.receive(self.daemon, self.model.as_deref(), self.options, &self.messages);
        let ended = unless_interrupted(receiving).await;
        // What was read of an answer that was stopped stays part of the conversation.
        if matches!(ended, Ok(Some(()))) || (ended.is_ok() && !reply.text.is_empty()) {
            self.messages.push(message("assistant", &reply.text));
            return Ok(());
        }
        self.messages.pop();
        if has_images {
            tell("The conversation goes on without the images.")?;
        }
        ended.map(drop)
    }
}

/// `None` after Ctrl+C.
async fn unless_interrupted<T>(work: impl Future<Output = Result<T, Error>>) -> Result<Option<T>, Error> {
    let done = tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => None,
        done = work => Some(done?),
    };
    if done.is_none() {
        // The daemon only stops once the connection's own task has closed it, and no task runs while a line is read.
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        tell("\nStopped.")?;
    }
    Ok(done)
}

fn is_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic))
}

fn history_file() -> Option<PathBuf> {
    let folder = user_folder("XDG_STATE_HOME", ".local/state")?.join("strata");
    std::fs::create_dir_all(&folder).ok()?;
    Some(folder.join("history"))
}

fn tell(text: &str) -> Result<(), Error> {
    Ok(writeln!(stderr(), "{}", printable(text, &['\n']))?)
}
