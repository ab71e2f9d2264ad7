//! What both programs show to a person: sizes, the progress bar, and text that came from elsewhere.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::protocol::engine::Progress;

pub fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

/// Such as "reading weights: 40% of 1.32 GiB".
pub fn describe(progress: &Progress) -> String {
    match (u128::from(progress.done_bytes) * 100).checked_div(progress.total_bytes.into()) {
        Some(percent) => format!("{}: {percent}% of {}", progress.stage, size(progress.total_bytes)),
        None => progress.stage.clone(),
    }
}

/// Spells out control characters, except those in `kept`, so that the text cannot steer a terminal or forge a log line.
pub fn printable(text: &str, kept: &[char]) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !kept.contains(&character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// A progress bar on stderr. It draws nothing unless that is a terminal.
#[derive(Default)]
pub struct Bar(Option<ProgressBar>);

impl Bar {
    /// `None` takes the bar off the screen.
    pub fn show(&mut self, progress: Option<&Progress>) {
        self.0.take_if(|bar| progress.is_none_or(|progress| bar.message() != progress.stage));
        let Some(progress) = progress else { return };
        let bar = self.0.get_or_insert_with(|| {
            let template = match progress.total_bytes {
                0 => "{spinner} {msg}",
                _ => "{msg} [{wide_bar}] {bytes} of {total_bytes}, {eta} left",
            };
            let style = ProgressStyle::with_template(template).expect("the templates are valid");
            ProgressBar::new(progress.total_bytes)
                .with_style(style.progress_chars("=> "))
                .with_message(progress.stage.clone())
                .with_position(progress.done_bytes)
                .with_finish(ProgressFinish::AndClear)
        });
        bar.set_length(progress.total_bytes);
        bar.set_position(progress.done_bytes);
    }

    /// Lets `print` write lines above the bar.
    pub fn suspend(&self, print: impl FnOnce()) {
        match &self.0 {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}
