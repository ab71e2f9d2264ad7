use std::collections::VecDeque;
use std::io::{IsTerminal, Write, stdout};
use std::time::{Duration, Instant};

use serde_json::json;
use strata_core::protocol::admin::{LoggedRequest, Status, Totals};
use strata_core::system::terminal::printable;

use super::{Output, requests, say, status};
use crate::daemon::Daemon;
use crate::error::Error;

const INTERVAL: Duration = Duration::from_millis(500);
const SAMPLES: usize = 48;
const REQUESTS: usize = 6;

pub async fn run(daemon: &Daemon, output: Output) -> Result<(), Error> {
    let mut speeds = VecDeque::new();
    let mut before = None::<(Instant, Totals)>;
    loop {
        let (status, requests) = match look(daemon).await {
            Ok(seen) => seen,
            Err(error) => return daemon.probe().await.and(Err(error)),
        };
        let speed = before.replace((Instant::now(), status.totals)).map_or(0.0, |(time, totals)| {
            status.totals.generated_tokens.saturating_sub(totals.generated_tokens) as f64 / time.elapsed().as_secs_f64()
        });
        speeds.push_back(speed);
        speeds.drain(..speeds.len().saturating_sub(SAMPLES));
        if output.json {
            let mut sample = json!(status);
            sample["tokens_per_second"] = speed.into();
            writeln!(stdout(), "{sample}")?;
        } else if stdout().is_terminal() {
            let speed = format!("{:<11}{} {speed:.1} tokens/s", "speed", plot(&speeds));
            draw(
                status::lines(&status)
                    .chain([speed, String::new()])
                    .chain(requests::table(&requests).take(1 + REQUESTS)),
            )?;
        } else {
            let time = jiff::Zoned::now().strftime("%T");
            let running = status.running.len();
            let queued = status.queued;
            say(format!("{time} {}, {running} running, {queued} waiting, {speed:.1} tokens/s", status.state.name()))?;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

async fn look(daemon: &Daemon) -> Result<(Status, Vec<LoggedRequest>), Error> {
    Ok((daemon.status().await?, daemon.requests().await?))
}

/// Overwrites the screen from its top, with long lines cut. Between two calls the terminal is in its usual mode, so
/// Ctrl+C leaves nothing to restore.
fn draw(lines: impl Iterator<Item = String>) -> Result<(), Error> {
    let screen: String = lines.map(|line| format!("\x1b[2K{}\n", printable(&line, &[]))).collect();
    write!(stdout(), "\x1b[H\x1b[?7l{screen}\x1b[?7h\x1b[J")?;
    Ok(stdout().flush()?)
}

fn plot(values: &VecDeque<f64>) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let peak = values.iter().copied().fold(1.0, f64::max);
    values.iter().map(|value| BARS[(value / peak * 7.0).ceil() as usize]).collect()
}
