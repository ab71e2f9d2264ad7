//! The syntax of flags' values. An error says what would have been right.

use std::path::PathBuf;
use std::time::Duration;

use axum::http::Uri;
pub use strata_core::protocol::values::*;

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mtp {
    File(PathBuf),
    Tokens(usize),
    /// The Python server's own folder.
    Foreign,
}

pub fn mtp(text: &str) -> std::io::Result<Mtp> {
    Ok(match text.parse() {
        Ok(tokens) => Mtp::Tokens(tokens),
        Err(_) if text.ends_with(".gguf") || text.ends_with(".safetensors") => Mtp::File(std::path::absolute(text)?),
        Err(_) => Mtp::Foreign,
    })
}

/// A size, or a bare number of MiB.
pub fn mebibytes(text: &str) -> Result<u64, &'static str> {
    match text.trim().parse::<u32>() {
        Ok(mebibytes) => Ok(u64::from(mebibytes) << 20),
        Err(_) => size(text),
    }
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => text.trim().parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok()),
    };
    duration.filter(|&duration| duration <= MAX_DURATION).ok_or("use seconds, or such as 90s, 10m or 2h, up to a year")
}

pub fn factor(text: &str) -> Result<f32, &'static str> {
    text.trim().parse().ok().filter(|factor| (1.0..=1024.0).contains(factor)).ok_or("use a number from 1 to 1024")
}

/// As a browser would send it.
pub fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_lowercase();
    let bare = origin.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some() && uri.path() == "/");
    let origin = match origin.split_once("://") {
        Some(("http", _)) => origin.trim_end_matches(":80"),
        Some(("https", _)) => origin.trim_end_matches(":443"),
        _ => &origin,
    };
    (bare || origin == "*").then(|| origin.into()).ok_or("use a scheme and a host, such as https://chat.example.com")
}

pub fn engine(text: &str) -> Result<(), &'static str> {
    (text == "strata").then_some(()).ok_or("there is only the real engine here; pass --engine strata, or leave it out")
}

#[cfg(test)]
mod tests {
    use strata_core::protocol::engine::ExpertCache;

    use super::*;

    #[test]
    fn sizes_and_durations_read_as_people_type_them() {
        for (text, bytes) in [("0", 0), ("8G", 8 << 30), ("1.5 GiB", 3 << 29), ("700mb", 700 << 20), ("12B", 12)] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "8", "G", "-1G", "1,5G", "8 gigs", "infG", "1e30T"] {
            assert!(size(text).is_err(), "{text}");
        }
        for (text, millis) in
            [("300", 300_000), ("0.5", 500), ("250ms", 250), ("10 min", 600_000), ("1h30m", 5_400_000)]
        {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-1", "-5m", "nan", "1e18", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert_eq!(expert_cache("4000"), Ok(ExpertCache::Experts(4000)));
        assert_eq!(expert_cache("4000M"), Ok(ExpertCache::Bytes(4000 << 20)));
        assert_eq!(origin("HTTPS://Chat.Example.com:443/").as_deref(), Ok("https://chat.example.com"));
        assert!(origin("chat.example.com").is_err() && origin("https://example.com/chat").is_err());
    }

    #[test]
    fn whatever_is_accepted_is_within_bounds() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces = ["9", "99999999", "0", ".", "-", "e", "G", "İ", "iB", "h", "ms", " ", "inf", ":", "é"];
        for _ in 0..50_000 {
            let text: String = (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
            assert!(size(&text).unwrap_or(0) < 1 << 60, "{text}");
            assert!(duration(&text).unwrap_or_default() <= MAX_DURATION, "{text}");
        }
    }
}
