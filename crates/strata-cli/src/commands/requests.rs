use strata_core::protocol::admin::{LoggedRequest, Usage};

use super::{say, say_json};
use crate::daemon::Daemon;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

pub async fn run(daemon: &Daemon, arguments: Arguments) -> Result<(), Error> {
    let requests: Vec<LoggedRequest> = daemon.get("/admin/requests").await?;
    if arguments.json {
        return say_json(&requests);
    }
    if requests.is_empty() {
        return say("no requests yet");
    }
    let heading = ["TIME", "ROUTE", "STATUS", "PROMPT", "CACHED", "OUTPUT", "TOK/S", "SECONDS", "OUTCOME"];
    for cells in [heading.map(String::from)].into_iter().chain(requests.into_iter().map(cells)) {
        let [time, route, numbers @ .., outcome] = cells;
        say(format!("{time:<10}{route:<26}{}  {outcome}", numbers.map(|number| format!("{number:>8}")).concat()))?;
    }
    Ok(())
}

fn cells(request: LoggedRequest) -> [String; 9] {
    let Usage { prompt_tokens, cached_tokens, generated_tokens, generation_ms, .. } = request.usage;
    let time = request.time.parse().map(|time: jiff::Timestamp| time.to_zoned(jiff::tz::TimeZone::system()));
    let speed = (generation_ms > 0.0).then(|| (generated_tokens - 1) as f64 * 1000.0 / generation_ms);
    [
        time.map_or(request.time, |time| time.strftime("%T").to_string()),
        request.route,
        request.status.to_string(),
        prompt_tokens.to_string(),
        cached_tokens.to_string(),
        generated_tokens.to_string(),
        speed.map_or("-".into(), |speed| format!("{speed:.1}")),
        format!("{:.2}", request.duration_ms / 1000.0),
        request.error.map_or(request.outcome.name().into(), |error| format!("{}: {}", error.code, error.message)),
    ]
}
