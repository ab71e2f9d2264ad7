//! The syntax of flags' values. An error says what would have been right.

use std::time::Duration;

use axum::http::Uri;
use strata_core::protocol::engine::{Device, ExpertCache, KvFormat, Speculation};

pub const ISAS: [&str; 5] = ["auto", "avx512-vnni", "avx512", "avx2", "portable"];
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, Clone)]
pub struct Kv {
    pub format: KvFormat,
    /// The format that was asked for and does not exist here.
    pub replaces: Option<String>,
}

pub fn kv(text: &str) -> Result<Kv, &'static str> {
    let (format, replaces) = match text.to_lowercase().as_str() {
        "f16" | "fp16" => (KvFormat::F16, None),
        "f32" | "fp32" => (KvFormat::F32, None),
        "int8" | "q8_0" => (KvFormat::Int8, None),
        "q4_0" | "k8v4" => (KvFormat::Int8, Some(text.into())),
        _ => return Err("use f16, f32 or int8"),
    };
    Ok(Kv { format, replaces })
}

pub fn device(text: &str) -> Result<Device, &'static str> {
    match text.to_lowercase().as_str() {
        "auto" => Some(Device::Auto),
        "cpu" => Some(Device::Cpu),
        "cuda" => Some(Device::Cuda(0)),
        other => other.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Device::Cuda),
    }
    .ok_or("use auto, cpu, cuda or cuda:N")
}

pub fn speculation(text: &str) -> Result<Speculation, &'static str> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(Speculation::Auto),
        "off" => Ok(Speculation::Off),
        "lookup" => Ok(Speculation::Lookup),
        _ => Err("use auto, off or lookup"),
    }
}

pub fn expert_cache(text: &str) -> Result<ExpertCache, &'static str> {
    match (text.to_lowercase().as_str(), text.parse()) {
        ("auto", _) => Ok(ExpertCache::Auto),
        ("off", _) | (_, Ok(0)) => Ok(ExpertCache::Off),
        (_, Ok(count)) => Ok(ExpertCache::Experts(count)),
        _ => size(text).map(ExpertCache::Bytes).map_err(|_| "use auto, off, a count of experts, or a size such as 8G"),
    }
}

/// In bytes. `G`, `GB` and `GiB` are all powers of 1,024, as memory is sold. A bare number could be bytes or MiB.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = match &text[number.len()..] {
        "" if number == "0" => Some(0),
        "b" => Some(0),
        "k" | "kb" | "kib" => Some(1),
        "m" | "mb" | "mib" => Some(2),
        "g" | "gb" | "gib" => Some(3),
        "t" | "tb" | "tib" => Some(4),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024_f64.powi(power));
    bytes.filter(|bytes| (0.0..1e18).contains(bytes)).map(|bytes| bytes as u64).ok_or("use a size such as 512M or 1.5G")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => text.trim().parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok()),
    };
    duration.filter(|&duration| duration <= MAX_DURATION).ok_or("use seconds, or such as 90s, 10m or 2h, up to a year")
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
