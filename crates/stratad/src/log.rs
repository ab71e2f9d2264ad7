//! The log on stderr: with times, colour and the progress bar in a terminal, with priorities in the journal.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write as _};
use std::sync::LazyLock;

use strata_core::protocol::engine::Progress;
use strata_core::system::terminal::{Bar, printable};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::outbox::Outbox;

enum Output {
    Line(String),
    Progress(Option<Progress>),
}

static OUTBOX: LazyLock<Outbox<Output>> = LazyLock::new(|| {
    let mut bar = Bar::default();
    Outbox::spawn(move |output| match output {
        Output::Line(line) => bar.suspend(|| write(&line)),
        Output::Progress(progress) => bar.show(progress.as_ref()),
    })
});

#[derive(Clone, Copy)]
enum Style {
    Timed {
        colour: bool,
    },
    Journal,
    /// For the daemon, which reads it with [`relay`].
    Engine,
}

pub fn start_daemon() {
    let stream = rustix::fs::fstat(io::stderr()).map(|found| format!("{}:{}", found.st_dev, found.st_ino));
    let journal = stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream));
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    start(if journal { Style::Journal } else { Style::Timed { colour } });
}

pub fn start_engine() {
    start(Style::Engine);
}

fn start(style: Style) {
    tracing_subscriber::registry().with(style).with(Targets::new().with_target("strata", LevelFilter::INFO)).init();
}

/// Logs a line of the engine's output, and returns its text.
pub fn relay(line: &str) -> &str {
    match line.split_at_checked(3) {
        Some(("<3>", text)) => tracing::error!("engine: {text}"),
        Some(("<4>", text)) => tracing::warn!("engine: {text}"),
        Some(("<6>", text)) => tracing::info!("engine: {text}"),
        _ => {
            tracing::info!("engine: {line}");
            return line;
        }
    }
    &line[3..]
}

pub fn show_progress(progress: Option<Progress>) {
    OUTBOX.send(Output::Progress(progress));
}

pub fn flush() {
    show_progress(None);
    OUTBOX.flush();
}

fn write(line: &str) {
    let _nobody_reads = io::stderr().write_all(line.as_bytes());
}

impl<S: Subscriber> Layer<S> for Style {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            let _infallible = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let text = printable(&text, &[]);
        let (priority, label, hue) = match *event.metadata().level() {
            Level::ERROR => (3, "error: ", 31),
            Level::WARN => (4, "warning: ", 33),
            _ => (6, "", 0),
        };
        let time = || jiff::Zoned::now().strftime("%F %T");
        let line = match self {
            Self::Engine => return write(&format!("<{priority}>{text}\n")),
            Self::Journal => format!("<{priority}>{text}\n"),
            Self::Timed { colour: false } => format!("{} {label}{text}\n", time()),
            Self::Timed { colour: true } => format!("\x1b[2m{}\x1b[0m \x1b[1;{hue}m{label}\x1b[0m{text}\n", time()),
        };
        OUTBOX.send(Output::Line(line));
    }
}
