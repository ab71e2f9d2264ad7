//! What a child process inherits of the daemon's environment.

use std::ffi::OsStr;

use tokio::process::Command;

use crate::config::KEY_VARIABLE;

/// A child must not speak to the service manager in this process's name.
const SERVICE_MANAGER: [&str; 3] = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];
const OUR_SECRETS: [&str; 3] = [KEY_VARIABLE, "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];
const SECRET_WORDS: [&str; 6] = ["KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIALS"];

/// For the user's own command, which may need secrets of its own, but none of the daemon's.
pub fn users_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for name in SERVICE_MANAGER.into_iter().chain(OUR_SECRETS) {
        command.env_remove(name);
    }
    if std::env::var_os("HF_ENDPOINT").is_some_and(|url| has_login(&url)) {
        command.env_remove("HF_ENDPOINT");
    }
    command
}

/// For the engine and the browser, which need no secret.
pub fn helper_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = users_command(program);
    for (name, value) in std::env::vars_os() {
        let words = name.to_string_lossy().to_uppercase();
        let is_secret = words.split('_').any(|word| SECRET_WORDS.contains(&word));
        let is_address = words.ends_with("_PROXY") || value.to_string_lossy().contains("://");
        if is_secret || (is_address && has_login(&value)) {
            command.env_remove(name);
        }
    }
    command
}

fn has_login(url: &OsStr) -> bool {
    url.as_encoded_bytes().contains(&b'@')
}
