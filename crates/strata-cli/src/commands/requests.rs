use strata_core::protocol::admin::{LoggedRequest, Usage};

use super::{Output, local_time};
use crate::daemon::Daemon;
use crate::error::Error;

pub async fn run(daemon: &Daemon, output: Output) -> Result<(), Error> {
    let requests = daemon.requests().await?;
    output.show(&requests, table(&requests))
}

pub fn table(requests: &[LoggedRequest]) -> impl Iterator<Item = String> {
    let heading = ["TIME", "ROUTE", "STATUS", "PROMPT", "CACHED", "OUTPUT", "TOK/S", "SECONDS", "OUTCOME"];
    [heading.map(String::from)].into_iter().chain(requests.iter().cloned().map(cells)).map(|cells| {
        let [time, route, numbers @ .., outcome] = cells;
        format!("{time:<10}{route:<26}{}  {outcome}", numbers.map(|number| format!("{number:>8}")).concat())
    })
}

fn cells(request: LoggedRequest) -> [String; 9] {
    let Usage { prompt_tokens, cached_tokens, generated_tokens, generation_ms, .. } = request.usage;
    let speed = (generation_ms > 0.0).then(|| (generated_tokens - 1) as f64 * 1000.0 / generation_ms);
    let outcome =
        request.error.map_or(request.outcome.name().into(), |error| format!("{}: {}", error.code, error.message));
    [
        local_time(&request.time, "%T"),
        request.route,
        request.status.to_string(),
        prompt_tokens.to_string(),
        cached_tokens.to_string(),
        generated_tokens.to_string(),
        speed.map_or("-".into(), |speed| format!("{speed:.1}")),
        format!("{:.2}", request.duration_ms / 1000.0),
        outcome + &request.model.map_or(String::new(), |model| format!(" ({model})")),
    ]
}
