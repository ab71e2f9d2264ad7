//! How long the hub asks a client to wait.

use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

/// For one request. The hub counts requests over five minutes.
pub const MAX_WAIT: Duration = Duration::from_secs(15 * 60);
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_GUESS: Duration = Duration::from_secs(60);

/// `None` if the answer is not one to wait out. `waited` is the time that this request has already lost.
pub fn pause(status: StatusCode, headers: &HeaderMap, waited: Duration) -> Option<Duration> {
    let asked = asked(headers);
    let pause = match status {
        StatusCode::TOO_MANY_REQUESTS => asked.unwrap_or(waited.min(MAX_GUESS)),
        StatusCode::SERVICE_UNAVAILABLE => asked?,
        _ => return None,
    };
    Some(pause.max(MIN_PAUSE))
}

/// `Retry-After` has seconds or a date, and `RateLimit` is like `"resolvers";r=0;t=55`.
fn asked(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date: &str| {
        let time = jiff::fmt::rfc2822::parse(date).ok()?.timestamp();
        Some(time.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
    };
    let retry = text(RETRY_AFTER.as_str()).and_then(|after| seconds(after).or_else(|| until(after)));
    // Its seconds are rounded down.
    let reset =
        text("ratelimit").and_then(|limit| limit.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    retry.or(reset.and_then(seconds).map(|reset| reset.saturating_add(MIN_PAUSE)))
}
